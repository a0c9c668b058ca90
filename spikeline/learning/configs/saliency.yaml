# The config of the shipped weights: from random weights, on scenes in which only the camera moves.
task: saliency
steps: 7000
validate_every: 1000
optimiser: {rate: 2.5e-3, warmup: 200}
networks: {saliency: {start: random}}
options: {batch: 12, clip_steps: [1, 1, 2, 1, 1, 2, 1, 5], moving: 0, empty: 0}
