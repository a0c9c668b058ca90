extends: tfp
stages:
  edges: {type: edges, inputs: {image: image}}
save: [edges]
