# Adds a motion head to the shipped `saliency`, and trains only that head.
task: saliency
steps: 2800
validate_every: 400
save_every: 50
optimiser: {rate: 3.0e-3, narrow: 0.3, warmup: 30}
networks:
  saliency: {grow: true, settings: {motion_head: 32}, train: [motion_head]}
options: {batch: 6, clip_steps: [5, 5, 5, 5, 5, 1], moving: 0.4, empty: 0.25, weights: {iou: 0.4, coarse: 0}, validation_clips: 24}
