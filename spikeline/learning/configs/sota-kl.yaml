# SOTA's table 4: the Kullback-Leibler divergence.
extends: sota-single-step
options: {distance: kl}
