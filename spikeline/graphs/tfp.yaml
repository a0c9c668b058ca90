# Texture from playback: the mean of the spikes in each clip. Fast, but with motion blur.
stages:
  spikes: {type: decode}
  image:  {type: tfp, inputs: {spikes: spikes}}
save: [image]
