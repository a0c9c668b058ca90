# SOTA's table 2, first row, single-step; and table 3's "OR", which has the same scores.
extends: sota-baseline
networks: {saliency: {settings: {steps: 1}}}
