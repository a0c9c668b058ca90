# Long GPU training from random weights, with the motion input and the motion head. It has never run on a GPU.
task: saliency
steps: 16000
launch: compiled
validate_every: 4000
save_every: 1000
optimiser: {rate: 2.5e-3, narrow: 0.6, warmup: 300, hold: 0.15, weight_decay: 0.08}
networks:
  saliency: {start: random, settings: {size: 192, motion: true, motion_head: 32}}
options: {batch: 56, clip_steps: [1, 1, 1, 5], moving: 0.3, validation_clips: 32, pool: {uses: 16, window: 8192}}
