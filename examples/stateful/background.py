import numpy as np
from pydantic import Field

from spikeline import IMAGE, Stage


class Foreground(Stage):
    """The absolute difference between each image and an exponential moving average of the earlier ones."""

    inputs = {"image": IMAGE}
    output = IMAGE
    stateful = True

    update_rate: float = Field(0.05, gt=0, le=1, description="the weight of each new image in the background")

    def run(self, readouts, image, state):
        results = []
        for frame in image.numpy():
            background = state.get("background", frame)
            results.append(np.abs(frame - background))
            state["background"] = background + self.update_rate * (frame - background)
        return np.stack(results)
