# Images, optical flow and saliency.
extends: reconstruct
stages:
  saliency: {type: saliency, inputs: {intervals: intervals}}
save: [image, flow, saliency]
