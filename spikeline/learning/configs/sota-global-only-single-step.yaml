# SOTA's table 2, second row, single-step.
extends: sota-global-only
networks: {saliency: {settings: {steps: 1}}}
