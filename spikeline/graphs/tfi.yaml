# Texture from interval: the reciprocal of the inter-spike interval. Fast and sharp, but noisy.
stages:
  spikes:    {type: decode}
  intervals: {type: interval, inputs: {spikes: spikes}}
  image:     {type: tfi, inputs: {intervals: intervals}}
save: [image]
