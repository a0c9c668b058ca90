# SOTA's table 3: "ADD w/o".
extends: sota-single-step
networks: {saliency: {settings: {fusion: add, depthwise: none}}}
