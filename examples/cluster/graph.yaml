# The stateless network costs most, so it gets two workers. The stateful stages run on the shared workers.
extends: reconstruct
stages:
  initial:
    resources: {gpus: 0.5, replicas: 2}
