# The shipped `merge`, for the shipped `initial`, `flow` and `transfer`. Set `options.videos` to use natural video too.
task: merge
steps: 1600
validate_every: 0
save_every: 250
optimiser: {rate: 1.5e-3, narrow: 0.5, warmup: 50, hold: 0.3, weight_decay: 0.02}
networks:
  initial: {train: false}
  flow: {train: false}
  transfer: {train: false}
  merge: {start: random}
options: {batch: 8, size: 64, clips: 7, grainy: 0.12, noisy: 0.6, filmed: 0.55, draws: 300, draw_every: 3, validation_clips: 12}
