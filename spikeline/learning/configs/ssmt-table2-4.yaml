# SSMT's table 2, case 4: the published network without memory. The other published presets extend it.
task: ssmt
steps: 90000  # 200 epochs of 3,600 samples; the paper does not say how many epochs it used
validate_every: 2250
save_every: 450
precision: float32
optimiser:
  {type: adam, rate: 1.0e-4, betas: [0.9, 0.999], weight_decay: 0, clip: null, warmup: 0, hold: 1, drop: 0.9, drop_every: 11250}
networks:
  initial:
    start: random
    settings: {full_size: true, width: 64, encoder_blocks: 4, decoder_blocks: 8, alignment: sia}
options:
  batch: 8
  size: 96
  clips: 10
  streams: false
  cuts: 0
  light_jumps: 0
  jolt: 0
  image_loss: l1
  weights: {initial: 1, image: 0, offsets: 0, flow: 0, iterations: 0, refined: 0}
