# SSMT, with one of Spike-Zoo's networks for its first image. Set initial.method and initial.weights.
stages:
  spikes:    {type: decode}
  intervals: {type: interval, inputs: {spikes: spikes}}
  initial:   {type: ./zoo.py:SpikeZoo, inputs: {spikes: spikes}}
  flow:      {type: fine_flow, inputs: {intervals: intervals}}
  image:     {type: transfer, inputs: {initial: initial, flow: flow, intervals: intervals}}
save: [image]
