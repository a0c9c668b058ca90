# SOTA's table 2, second row: the baseline with global debias.
extends: sota
networks: {saliency: {settings: {depthwise: none, fusion: or}}}
