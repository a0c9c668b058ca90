# SSMT's table 3, case A: no motion memory, and a frozen flow head.
# Pass to --start-from the run directory of ssmt-table3-a-flow.
extends: ssmt-published
networks:
  flow: {train: false, settings: {motion_memory: false}}
