# The second phase of the shipped `saliency`: empty scenes, pasted objects, and any pairs in `options.extra_data`.
task: saliency
steps: 2800
validate_every: 0
save_every: 50
optimiser: {rate: 1.5e-3, narrow: 0.5, warmup: 60, hold: 0.2, weight_decay: 0.05}
networks: {saliency: {}}
options:
  batch: 24
  clip_steps: [1, 1, 1, 1, 1, 1, 1, 2, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 5]
  moving: 0.12
  empty: 0.1
  extra: 0.04
