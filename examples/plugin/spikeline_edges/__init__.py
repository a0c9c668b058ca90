import numpy as np

from spikeline import IMAGE, stage


@stage(inputs={"image": IMAGE}, output=IMAGE)
def edges(image, gain: float = 4.0):
    """Compute the gradient magnitude of each image."""
    return gain * np.hypot(*np.gradient(image.numpy(), axis=(1, 2)))
