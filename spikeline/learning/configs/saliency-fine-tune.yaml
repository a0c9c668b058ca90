# Fine-tunes the shipped `saliency` weights on images with masks, or on recordings with masks.
task: saliency
steps: 1000
optimiser: {rate: 2.0e-4, warmup: 20, weight_decay: 0}
networks: {saliency: {}}
options: {batch: 8, freeze_norms: true}
