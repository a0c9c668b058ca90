"""The base class of network stages that have state, and that can run in either direction of time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from pydantic import Field

from spikeline.stages.base import State
from spikeline.stages.data.frames import Frames, to_tensor
from spikeline.stages.data.spikes import Intervals, negate_range
from spikeline.stages.learned.base import NetworkStage

if TYPE_CHECKING:
    from torch import Tensor


class RecurrentNetworkStage(NetworkStage):
    """A network stage whose `step` runs once for each clip, in processing order: reversed in time if `backward`."""

    stateful = True

    backward: bool = Field(False, description="run from the last image to the first, so 'previous' means the next")

    def runs_backward(self) -> bool:
        return self.backward

    def run_batches(
        self, readouts: range, intervals: Intervals, state: State, compute_batch: Callable[[range, Intervals], Tensor]
    ) -> Frames:
        """Compute the frames at `readouts`, batch by batch in processing order.

        Args:
            readouts: The read-outs to produce.
            intervals: The input, which covers the clips of `readouts`.
            state: The stage's state. Its arrays are replaced with tensors on the device before the first batch.
            compute_batch: Takes a batch's ascending read-outs and its padded clips, and returns the batch's outputs.
                The clips and the outputs are in processing order.
        """

        def iterate_batches() -> Iterator[Tensor]:
            state.update({name: to_tensor(value, self._device) for name, value in state.items()})
            batches, padded = self.split_batches(readouts, intervals.shape), intervals.on(self._device).padded()
            if self.backward:
                # An interval is not symmetric about its read-out, so reverse the spikes and not the intervals.
                reversed_intervals = Intervals(negate_range(padded.readouts), padded.spikes.reversed())
                outputs = [
                    compute_batch(batch, reversed_intervals.clips(negate_range(batch))).flip(0)
                    for batch in reversed(batches)
                ]
                yield from reversed(outputs)
            else:
                yield from (compute_batch(batch, padded.clips(batch)) for batch in batches)

        return self.collect_frames(readouts, intervals.shape, iterate_batches())
