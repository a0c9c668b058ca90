# SOTA as published (Liu et al. 2025), in its multi-step mode. docs/methods-saliency.md lists the unspecified details.
task: saliency
steps: 200000
validate_every: 5000
save_every: 1000
optimiser: {type: adam, rate: 2.0e-4, betas: [0.9, 0.999], weight_decay: 2.0e-5, clip: null, warmup: 0, hold: 1}
networks:
  saliency:
    start: random
    settings:
      size: 256
      steps: 5
      spiking_only: true
      decay: 1
      widths: [32, 64, 128, 256, 512]
      pyramid_depths: [0, 0, 0, 0]
      refine_depths: [1, 1, 1]
      debias_blocks: 6
      depthwise: separate
      fusion: project
options:
  batch: 2
  distance: em
  weights: {cross_entropy: 1, iou: 1, ssim: 1, mse: 1, transport: 1, coarse: 0}
