# Images by SSMT, merged from a forward and a backward recurrent pass.
stages:
  spikes:    {type: decode}
  intervals: {type: interval, inputs: {spikes: spikes}}
  initial:   {type: initial, inputs: {spikes: spikes, intervals: intervals}}
  flow:      {type: fine_flow, inputs: {intervals: intervals}}
  past:      {type: transfer, inputs: {initial: initial, flow: flow, intervals: intervals}}
  back_flow: {type: fine_flow, inputs: {intervals: intervals}, params: {backward: true}}
  future:    {type: transfer, inputs: {initial: initial, flow: back_flow, intervals: intervals}, params: {backward: true}}
  image:     {type: learned_merge, inputs: {past: past, future: future, initial: initial}}
save: [image, initial]  # both passes read `initial`; saving it avoids computing it twice
