# Texture from short-term plasticity: the rate inferred from a model synapse. The result is similar to tfi.
extends: tfi
stages:
  image: {type: tfstp, inputs: {intervals: intervals}}
