# SOTA in its single-step mode, which is also the last row of its tables 3 and 4.
extends: sota
networks: {saliency: {settings: {steps: 1}}}
