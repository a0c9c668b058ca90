"""The `transfer` stage: intensity memory transfer (eq. 8 of Dong et al.'s SSMT)."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING, ClassVar

from spikeline.core.series import CLIP_LENGTH, CLIP_STRIDE, FLOW, IMAGE, INTERVALS, Kind
from spikeline.stages.base import Context, State
from spikeline.stages.data.frames import Frames
from spikeline.stages.data.spikes import Intervals
from spikeline.stages.learned.recurrent import RecurrentNetworkStage
from spikeline.stages.networks.settings import MemorySettings
from spikeline.stages.networks.static_means import STATIC_CONTEXT, compute_static_means

if TYPE_CHECKING:
    from torch import Tensor

    from spikeline.stages.networks.ssmt.memory_net import AdditiveMemory, MemoryNet


class Transfer(RecurrentNetworkStage):
    """Improves each image with a memory of the earlier images, warped along the flow."""

    inputs: ClassVar[dict[str, Kind]] = {"initial": IMAGE, "flow": FLOW, "intervals": INTERVALS}
    output = IMAGE
    architecture = MemorySettings
    seconds_per_pixel = 1e-6
    scratch_per_pixel = 1200
    gpu_bytes_per_pixel = 1000, 1200

    _network: MemoryNet | AdditiveMemory

    def context(self) -> dict[str, Context]:
        return {"intervals": (STATIC_CONTEXT, STATIC_CONTEXT), "initial": (0, 0 if self.backward else CLIP_STRIDE)}

    def build(self, settings: MemorySettings) -> MemoryNet | AdditiveMemory:
        from spikeline.stages.networks.ssmt.memory_net import AdditiveMemory, MemoryNet

        return MemoryNet(settings) if settings.fusion == "gated" else AdditiveMemory(settings)

    def run(self, readouts: range, initial: Frames, flow: Frames, intervals: Intervals, state: State) -> Frames:
        import torch

        from spikeline.stages.networks.clip_features import bin_rates
        from spikeline.stages.networks.recurrence import iterate_memory_steps
        from spikeline.stages.networks.ssmt.memory_net import stack_context

        network, device = self._network, self._device

        @cache
        def get_padded_intervals() -> Intervals:
            return intervals.on(device).padded()

        @cache  # for the whole chunk, because adjacent images share most of their blocks
        def get_static_means() -> Tensor:
            return compute_static_means(get_padded_intervals(), readouts, device)

        def compute_batch(batch: range, clips: Intervals) -> Tensor:
            context = None
            if network.settings.look_ahead:
                static_means = get_static_means()[readouts.index(batch[0]) :][: len(batch)]
                context = stack_context(self._order_batch(static_means)[None], self._slice_next(initial, batch)[None])
            if self.backward and network.settings.exposure == "preceding":
                rates = _mirror_rates(get_padded_intervals(), batch, device)
            else:
                rates = clips.rates(device)
            outputs = iterate_memory_steps(
                self._cuda_graph_step,
                self._slice_batch(initial, batch)[None],
                bin_rates(rates[None])[None],
                self._slice_batch(flow, batch)[None],
                state,
                rates.new_full((1, 1, 1, 1), bool(state)),
                state_channels=network.state_channels,
                context=context,
            )
            return torch.cat([memory[:, 0] for (memory,) in outputs])

        return self.run_batches(readouts, intervals, state, compute_batch)

    def step(self, *inputs: Tensor) -> tuple[Tensor]:
        """Return the memory after one clip. The arguments are those of `MemoryNet.forward`."""
        return (self._network(*inputs).memory,)

    def _order_batch(self, items: Tensor) -> Tensor:
        """Return `items`, which ascend in time, in processing order."""
        return items.flip(0) if self.backward else items

    def _slice_batch(self, frames: Frames, batch: range) -> Tensor:
        """Return the padded `frames` at the read-outs `batch`, as (read-out, channel, y, x) in processing order."""
        return self._order_batch(frames.between(batch[0], batch[-1]).planes(self._device))

    def _slice_next(self, frames: Frames, batch: range) -> Tensor:
        """Return what `_slice_batch` does for the successors of `batch`. The last image of a recording has none.

        Neither has any image of a backward pass: it is merged with a forward pass, and must not share a stale past.
        """
        images = self._slice_batch(frames, range(batch[0], batch[-1] + CLIP_STRIDE + 1, CLIP_STRIDE))
        return images[:0] if self.backward else images[1:]


def _mirror_rates(intervals: Intervals, centers: range, device: str) -> Tensor:
    """Return the rates, (read-out, y, x), that a sensor would report for the clips of `centers` if time ran backward.

    A read-out holds the light before its instant, and an interval ends at its spike. Each delays a rate by half a
    read-out, so the mirror's axis is one read-out after an image. The last rates of a recording are repeated.
    """
    import torch

    readouts = range(centers[0] - CLIP_LENGTH // 2 + 2, centers[-1] + CLIP_LENGTH // 2 + 3)
    rates = intervals.between(readouts[0], readouts[-1]).rates(device)
    return rates[torch.arange(len(readouts) - 1, -1, -1, device=device).clamp(max=len(rates) - 1)]
