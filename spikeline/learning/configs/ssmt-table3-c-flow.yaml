# Step 1 of SSMT's table 3, case C: flow from spikes, not intervals.
extends: ssmt-published-flow
networks:
  flow: {settings: {reads: spikes}}
