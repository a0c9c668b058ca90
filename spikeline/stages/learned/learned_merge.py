"""The `learned_merge` stage: the image of `reconstruct-two-way`, from its two passes."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from spikeline.core.series import IMAGE, Kind
from spikeline.stages.data.frames import Frames
from spikeline.stages.learned.base import NetworkStage
from spikeline.stages.networks.settings import MergeSettings

if TYPE_CHECKING:
    from spikeline.stages.networks.ssmt.merge_net import MergeNet


class LearnedMerge(NetworkStage):
    """Merges `past`, from a forward pass, and `future`, from a backward pass, with weights that a network predicts."""

    inputs: ClassVar[dict[str, Kind]] = {"past": IMAGE, "future": IMAGE, "initial": IMAGE}
    output = IMAGE
    architecture = MergeSettings
    seconds_per_pixel = 2e-7
    scratch_per_pixel = 300
    gpu_bytes_per_pixel = 300, 300

    _network: MergeNet

    def build(self, settings: MergeSettings) -> MergeNet:
        from spikeline.stages.networks.ssmt.merge_net import MergeNet

        return MergeNet(settings)

    def run(self, readouts: range, past: Frames, future: Frames, initial: Frames) -> Frames:
        inputs = past, future, initial
        batches = (
            self._network(*(frames.between(batch[0], batch[-1]).planes(self._device) for frames in inputs))[:, 0]
            for batch in self.split_batches(readouts, past.shape)
        )
        return self.collect_frames(readouts, past.shape, batches)
