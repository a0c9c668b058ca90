# A small SSMT from random weights, all three networks jointly. It takes about two hours on two cores.
task: ssmt
steps: 11400
validate_every: 1000
networks:
  initial: {start: random}
  flow: {start: random}
  transfer: {start: random}
options: {batch: 4, size: 64, clips: 4, grainy: 0}
