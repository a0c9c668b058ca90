"""The `saliency` stage: salient regions from a spiking network (based on Liu et al.'s SOTA)."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar

from spikeline.core.series import CLIP_STRIDE, INTERVALS, SALIENCY, Kind
from spikeline.core.units import MAX_FRAME_SIDE
from spikeline.stages.base import ClipStage, Context
from spikeline.stages.data.frames import Frames
from spikeline.stages.data.spikes import Intervals
from spikeline.stages.learned.base import NetworkStage
from spikeline.stages.networks.settings import MAX_SALIENCY_STEPS, SaliencySettings

if TYPE_CHECKING:
    from torch import Tensor

    from spikeline.stages.networks.sota.saliency_net import SaliencyNet

STEP_STRIDE = CLIP_STRIDE // (MAX_SALIENCY_STEPS - 1)  # read-outs between the network's time steps
# GPU memory for each image: of the network, which runs at a fixed size, and of the rates and maps at the frame's size.
NETWORK_GPU_BYTES, FRAME_GPU_BYTES_PER_PIXEL = 30_000_000, 50


def get_step_readouts(last_readout: int, step_count: int) -> range:
    """Return the read-outs of the `step_count` time steps that give the saliency map at `last_readout`."""
    return range(last_readout - (step_count - 1) * STEP_STRIDE, last_readout + 1, STEP_STRIDE)


class Saliency(NetworkStage, ClipStage):
    """Estimates each pixel's saliency, 0 to 1, with a spiking network. The shipped weights are for research only."""

    inputs: ClassVar[dict[str, Kind]] = {"intervals": INTERVALS}
    output = SALIENCY
    architecture = SaliencySettings
    is_spiking = True
    spatial_context = MAX_FRAME_SIDE  # an object is salient relative to the whole frame
    # Both costs are for 400x250 frames. The network's own cost does not depend on the frame size.
    seconds_per_pixel = 6e-7
    scratch_per_pixel = 1600

    _network: SaliencyNet

    def context(self) -> dict[str, Context]:
        return {"intervals": (CLIP_STRIDE, 0)}

    def build(self, settings: SaliencySettings) -> SaliencyNet:
        from spikeline.stages.networks.sota.saliency_net import SaliencyNet

        return SaliencyNet(settings)

    def step(self, rates: Tensor) -> tuple[Tensor]:
        """Return the last time step's logits, (batch, 1, y, x), for `rates` of shape (step, batch, 1, y, x)."""
        logits, _ = self._network(rates)
        return (logits[-1],)

    def estimate_gpu_bytes(self, pixel_count: int, batch_size: int) -> int:
        return batch_size * (NETWORK_GPU_BYTES + FRAME_GPU_BYTES_PER_PIXEL * pixel_count)

    def run(self, readouts: range, intervals: Intervals) -> Frames:
        batches = self._iterate_batches(readouts, intervals.on(self._device))
        return self.collect_frames(readouts, intervals.shape, batches)

    def _iterate_batches(self, readouts: range, intervals: Intervals) -> Iterator[Tensor]:
        import torch.nn.functional as F

        from spikeline.stages.networks.sota.saliency_net import resize_maps

        size, step_count = self._network.settings.size, self._network.settings.steps
        for batch in self.split_batches(readouts, (size, size)):
            rates = intervals.at(range(batch[0] - CLIP_STRIDE, batch[-1] + 1, STEP_STRIDE)).rates(self._device)
            # The windows overlap: the last time step of one image is the first of the next.
            windows = resize_maps(rates, size).unfold(0, MAX_SALIENCY_STEPS, MAX_SALIENCY_STEPS - 1).movedim(-1, 0)
            (logits,) = self._cuda_graph_step(windows[-step_count:])
            yield F.interpolate(logits, intervals.shape, mode="bilinear")[:, 0].sigmoid()
