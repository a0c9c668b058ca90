# Motion-aligned filtering: the most accurate reconstruction that uses no trained network.
extends: tfi
stages:
  image: {type: maf, inputs: {intervals: intervals}}
