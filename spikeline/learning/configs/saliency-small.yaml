# A small network from random weights: a smoke test for a dataset, which takes minutes on a CPU.
task: saliency
steps: 600
validate_every: 600
optimiser: {rate: 4.0e-3, warmup: 20}
networks:
  saliency:
    start: random
    settings: {size: 64, widths: [16, 32, 48, 64, 64], pyramid_depths: [1, 1, 1, 1], debias_blocks: 1, motion: true}
options: {batch: 10, clip_steps: [3, 1, 5], moving: 0.5}
