# SOTA's table 2, first row: neither micro-debias nor global debias.
extends: sota
networks: {saliency: {settings: {depthwise: none, fusion: or}}}
options: {weights: {mse: 0, transport: 0}}
