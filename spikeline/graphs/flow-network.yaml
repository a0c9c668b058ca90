# Optical flow from SSMT's network alone, without refinement.
stages:
  spikes:    {type: decode}
  intervals: {type: interval, inputs: {spikes: spikes}}
  flow:      {type: flow, inputs: {intervals: intervals}}
save: [flow]
