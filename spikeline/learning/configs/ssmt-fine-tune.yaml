# Fine-tunes the shipped `initial` and `transfer` on photographs, or on recordings with ground-truth images.
task: ssmt
steps: 2000
optimiser: {rate: 2.0e-4, warmup: 50}
networks:
  initial: {}
  flow: {train: false}
  transfer: {}
options: {batch: 4, size: 64, clips: 4}
