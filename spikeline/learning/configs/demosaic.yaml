# The shipped weights of `demosaic`, from random weights. The data are color photographs.
task: demosaic
steps: 9000
validate_every: 1000
save_every: 250
optimiser: {rate: 3.0e-3, narrow: 0.5, warmup: 50, hold: 0.5, weight_decay: 0.03, clip: 1}
networks:
  demosaic: {start: random}
options:
  pool: {uses: 80, window: 768}
