# SOTA's table 4: the Euclidean distance.
extends: sota-single-step
options: {distance: euclidean}
