"""The `initial` stage: the first image of each clip, which has no memory of earlier ones."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar

from spikeline.core.series import IMAGE, INTERVALS, SPIKES, Kind
from spikeline.stages.base import ClipStage, Context
from spikeline.stages.data.frames import Frames
from spikeline.stages.data.spikes import Intervals, Spikes
from spikeline.stages.learned.base import NetworkStage
from spikeline.stages.learned.fast import Fast, iterate_blended_images
from spikeline.stages.networks.fast.settings import INTERVAL_SPAN
from spikeline.stages.networks.settings import ClipSettings

if TYPE_CHECKING:
    from torch import Tensor

    from spikeline.stages.networks.fast.blend_net import BlendNet
    from spikeline.stages.networks.ssmt.clip_net import ClipNet


class Initial(NetworkStage, ClipStage):
    """Reconstructs each image without memory, by the network of `fast` or, with other weights, by SSMT's eq. 7."""

    inputs: ClassVar[dict[str, Kind]] = {"spikes": SPIKES, "intervals": INTERVALS}
    output = IMAGE
    architecture = ClipSettings
    shipped_network = "fast"
    seconds_per_pixel = Fast.seconds_per_pixel
    scratch_per_pixel = Fast.scratch_per_pixel
    gpu_bytes_per_pixel = 1150, 1300  # for either network

    _network: BlendNet | ClipNet

    def context(self) -> dict[str, Context]:
        return super().context() | {"intervals": INTERVAL_SPAN}

    def build(self, settings: ClipSettings) -> BlendNet | ClipNet:
        from spikeline.stages.networks.fast.blend_net import BlendNet
        from spikeline.stages.networks.ssmt.clip_net import ClipNet

        return BlendNet(settings.fast) if settings.fast else ClipNet(settings)

    def run(self, readouts: range, spikes: Spikes, intervals: Intervals) -> Frames:
        from spikeline.stages.networks.fast.blend_net import BlendNet

        if isinstance(self._network, BlendNet):
            batches = iterate_blended_images(self._network, readouts, intervals, self._device)
        else:
            batches = self._iterate_batches(readouts, spikes, intervals)
        return self.collect_frames(readouts, spikes.shape, batches)

    def _iterate_batches(self, readouts: range, spikes: Spikes, intervals: Intervals) -> Iterator[Tensor]:
        device, last_subclip = self._device, None
        padded_spikes, padded_intervals = spikes.on(device).padded(), intervals.on(device).padded()
        for batch in self.split_batches(readouts, spikes.shape):
            batch_spikes = padded_spikes.clips(batch).tensor(device)
            batch_rates = padded_intervals.clips(batch).rates(device)
            images, _, last_subclip = self._network(batch_spikes[None], batch_rates[None], last_subclip)
            yield images[:, 0]
