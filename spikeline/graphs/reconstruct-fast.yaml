# Images at video rate on a CPU: classic motion compensation, corrected by a small network.
extends: tfi
stages:
  image: {type: fast, inputs: {intervals: intervals}}
