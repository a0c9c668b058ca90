# An installed module needs no wrapper code.
stages:
  spikes: {type: decode}
  image:
    type: torch
    inputs: {spikes: spikes}
    params:
      module: torch.nn:Conv2d
      arguments: {in_channels: 41, out_channels: 1, kernel_size: 1, bias: false}
      weights: window.pth
save: [image]
