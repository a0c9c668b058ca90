# SOTA's table 4: the Jensen-Shannon divergence.
extends: sota-single-step
options: {distance: js}
