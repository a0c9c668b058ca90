# Salient object detection: a map with values from 0 to 1.
stages:
  spikes:    {type: decode}
  intervals: {type: interval, inputs: {spikes: spikes}}
  saliency:  {type: saliency, inputs: {intervals: intervals}}
save: [saliency]
