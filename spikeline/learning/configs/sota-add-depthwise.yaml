# SOTA's table 3: "ADD w/ DwConv".
extends: sota-single-step
networks: {saliency: {settings: {fusion: add}}}
