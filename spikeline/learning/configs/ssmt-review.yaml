# Trains only the review head of `transfer`, which is added if absent, on cached activations. It needs 2 GB of memory.
task: review
steps: 2400
validate_every: 0
save_every: 200
optimiser: {rate: 1.0e-3, narrow: 0.5, warmup: 50, hold: 0.2, weight_decay: 0.01}
networks:
  initial: {train: false}
  flow: {train: false}
  transfer: {grow: true, settings: {review: 32}, train: [review]}
options: {batch: 4, size: 56, clips: 4, grainy: 0.1, noisy: 0.55, filmed: 0.4, saturated: 0.1, true_flow: 0.85, draws: 320, draw_every: 4, images: 12, validation_clips: 12}
