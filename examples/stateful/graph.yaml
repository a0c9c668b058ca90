extends: tfp
stages:
  moving: {type: ./background.py:Foreground, inputs: {image: image}, params: {update_rate: 1e-1}}
save: [moving]
