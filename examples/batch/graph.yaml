# Quick previews: TFI at half size, with the noise of four images averaged.
extends: tfi
stages:
  preview: {type: bin, inputs: {image: image}, params: {pixels: 2, images: 4}}
save: [preview]
