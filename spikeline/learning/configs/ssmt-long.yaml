# Long GPU training of `flow` and `transfer`, from the shipped weights. It has never run on a GPU.
extends: ssmt-filmed
steps: 16000
launch: compiled
validate_every: 4000
save_every: 500
optimiser: {rate: 1.0e-3, narrow: 0.3, warmup: 200, hold: 0.2, weight_decay: 0.03}
networks:
  flow: {train: true}
options:
  batch: 24
  size: 96
  clips: 5
  pool: {uses: 10, window: 768}
