# SOTA's table 3: "SOTA w/o DwConv".
extends: sota-single-step
networks: {saliency: {settings: {depthwise: none}}}
