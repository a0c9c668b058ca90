# Step 1 of SSMT's table 3, case A: no motion memory.
extends: ssmt-published-flow
networks:
  flow: {settings: {motion_memory: false}}
