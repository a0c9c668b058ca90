# The config of the shipped `accurate_saliency` decoder. It needs spikeline[saliency].
task: accurate_saliency
steps: 2000
validate_every: 500
save_every: 100
optimiser: {rate: 2.0e-3, narrow: 0.7, warmup: 40, hold: 0.2, weight_decay: 0.2}
networks: {accurate_saliency: {start: random}}
options: {batch: 8, scenes: 2900}
