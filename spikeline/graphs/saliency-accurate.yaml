# Salient object detection from images and their motion, with a pretrained backbone. It needs spikeline[saliency].
extends: reconstruct-fast
stages:
  flow:     {type: fine_flow, inputs: {intervals: intervals}}
  saliency: {type: accurate_saliency, inputs: {image: image, flow: flow}}
save: [image, saliency]
