# SSMT's table 3, case B: the flow head is frozen. Pass to --start-from the run directory of ssmt-published-flow.
extends: ssmt-published
networks:
  flow: {train: false}
