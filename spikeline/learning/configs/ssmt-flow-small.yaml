# `flow` alone from random weights: a smoke test for the trainer, which takes minutes on a CPU.
task: ssmt
steps: 1600
validate_every: 300
optimiser: {rate: 2.0e-3, warmup: 30}
networks:
  flow: {start: random}
options: {batch: 8, size: 64, clips: 2, grainy: 0, noisy: 0, filmed: 0.7, jolt: 0.2, validation_size: 64, validation_clips: 4}
