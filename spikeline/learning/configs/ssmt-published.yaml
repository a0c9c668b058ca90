# SSMT as published, step 2. Pass to --start-from the run directory of ssmt-published-flow.
extends: ssmt-table2-4
networks:
  first: {train: false}
  flow:
    start: given
    train: [step]  # RAFT's flow head
    settings: {design: raft, reads: intervals, motion_memory: true}
  transfer:
    start: random
    settings: {fusion: additive, width: 64, blocks: 4}
options:
  weights: {initial: 0, image: 1}
