# One of Spike-Zoo's networks. Set image.method and image.weights.
stages:
  spikes: {type: decode}
  image: {type: ./zoo.py:SpikeZoo, inputs: {spikes: spikes}}
save: [image]
