# The main training phase of the shipped `transfer`. Set `options.videos` to use natural video too.
task: ssmt
steps: 1800
validate_every: 0
save_every: 50
optimiser: {rate: 2.5e-4, narrow: 0.15, warmup: 30, hold: 0.15, weight_decay: 0.02, clip: 1}
networks:
  initial: {train: false}
  flow: {train: false}
  transfer: {grow: true, settings: {review: 32, look_ahead: true}}
options:
  batch: 4
  size: 56
  clips: 4
  grainy: 0.2
  noisy: 0.6
  filmed: 0.5
  true_flow: 0.85
  image_loss: log
  weights: {image: 1, refined: 0.1}
  validation_clips: 12
  pool: {uses: 5, window: 400}
