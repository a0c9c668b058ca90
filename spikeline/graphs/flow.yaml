# Optical flow from each image to the previous image: a network's estimate, refined at full resolution.
stages:
  spikes:    {type: decode}
  intervals: {type: interval, inputs: {spikes: spikes}}
  flow:      {type: fine_flow, inputs: {intervals: intervals}}
save: [flow]
