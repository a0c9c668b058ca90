# The shipped weights of `reconstruct-fast`, from random weights. Add `--set options.videos=VIDEOS` for the same data.
task: fast
steps: 16000
validate_every: 2000
save_every: 1000
optimiser: {rate: 3.0e-3, narrow: 0.5, warmup: 50, hold: 0.15, weight_decay: 0.03, clip: 1}
networks:
  fast: {start: random}
options:
  batch: 8
  size: 64
  grainy: 0.15
  noisy: 0.6
  filmed: 0.4
  saturated: 0.12
  validation_scenes: 8
  pool: {uses: 30, window: 2048}
