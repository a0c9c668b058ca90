"""Toy stages that are correct only if their items are 20 read-outs apart."""

import numpy as np

from spikeline import FLOW, IMAGE, SPIKES, ClipStage, Stage, stage
from tests.support.toy_stages import Chain


class ClipChain(Chain):
    supports_any_stride = False

    def run(self, readouts, image, state):
        assert readouts.step == 20
        assert image.readouts == readouts
        assert state.get("last", readouts[0] - 20) == readouts[0] - 20 or self.backward
        state["last"] = readouts[-1]
        return super().run(readouts, image, state)


@stage(inputs={"spikes": SPIKES}, output=IMAGE, clips=True)
def average_clip(readouts, spikes):
    clips = np.lib.stride_tricks.sliding_window_view(spikes.numpy(), 41, axis=0)[::20]
    return clips.mean(-1)


@stage(inputs={"spikes": SPIKES}, output=FLOW, clips=True)
def make_constant_flow(readouts, spikes):
    return np.full((len(readouts), *spikes.shape, 2), (5, -2.5))


class ReadFlow(Stage):
    """A tenth of the flow along x, as a stage that expects the default stride receives it."""

    inputs = {"flow": FLOW}
    output = IMAGE
    supports_any_stride = False

    def run(self, readouts, flow):
        return flow.numpy()[..., 0] / 10


class BlurClip(ClipStage):
    """The mean of a clip over 7x7 pixels, which are zero beyond the frame."""

    inputs = {"spikes": SPIKES}
    output = IMAGE
    spatial_context = 3

    def run(self, readouts, spikes):
        counts = np.stack([spikes.clips(range(n, n + 1)).numpy().sum(0) for n in readouts])
        padded = np.pad(counts, ((0, 0), (3, 3), (3, 3)))
        return np.lib.stride_tricks.sliding_window_view(padded, (7, 7), axis=(1, 2)).mean((-1, -2)) / 41
