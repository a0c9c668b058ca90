# Images by spike stream memory transfer (SSMT).
stages:
  spikes:    {type: decode}
  intervals: {type: interval, inputs: {spikes: spikes}}
  initial:   {type: initial, inputs: {spikes: spikes, intervals: intervals}}
  flow:      {type: fine_flow, inputs: {intervals: intervals}}
  image:     {type: transfer, inputs: {initial: initial, flow: flow, intervals: intervals}}
save: [image]
