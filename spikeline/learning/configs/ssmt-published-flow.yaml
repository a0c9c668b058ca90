# SSMT as published, step 1: RAFT with motion memory, supervised by ground-truth flow.
extends: ssmt-table2-4
optimiser: {clip: 1}
networks:
  initial: null
  flow:
    start: random
    settings: {design: raft, width: 128, radius: 4, levels: 4, iterations: 8}
options:
  weights: {initial: 0, flow: 1, iterations: 1}
