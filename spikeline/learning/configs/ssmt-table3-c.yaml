# SSMT's table 3, case C: flow from spikes, not intervals. Pass to --start-from the run directory of ssmt-table3-c-flow.
extends: ssmt-published
networks:
  flow: {settings: {reads: spikes}}
