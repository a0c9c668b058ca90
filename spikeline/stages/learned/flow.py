"""The `flow` stage: optical flow with motion memory (eq. 9 to 11 of Dong et al.'s SSMT)."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from spikeline.core.series import FLOW, INTERVALS, Kind
from spikeline.stages.base import ClipStage, State
from spikeline.stages.data.frames import Frames
from spikeline.stages.data.spikes import Intervals
from spikeline.stages.learned.recurrent import RecurrentNetworkStage
from spikeline.stages.networks.settings import FlowSettings

if TYPE_CHECKING:
    from torch import Tensor

    from spikeline.stages.networks.raft.flow_net import FlowNet


class Flow(RecurrentNetworkStage, ClipStage):
    """Estimates the flow from each image to the previous one, in pixels, with a RAFT that starts from the last flow."""

    inputs: ClassVar[dict[str, Kind]] = {"intervals": INTERVALS}
    output = FLOW
    architecture = FlowSettings
    seconds_per_pixel = 5e-7
    scratch_per_pixel = 700
    gpu_bytes_per_pixel = 700, 700

    iterations: int | None = Field(None, ge=1, le=64, description="update iterations; by default, as in training")

    _network: FlowNet

    def build(self, settings: FlowSettings) -> FlowNet:
        from spikeline.stages.networks.raft.flow_net import build_flow_net

        return build_flow_net(settings)

    def run(self, readouts: range, intervals: Intervals, state: State) -> Frames:
        return self.run_batches(readouts, intervals, state, lambda _, clips: self._compute_flows(clips, state))

    def step(
        self, features: Tensor, context: Tensor, hidden: Tensor, previous_features: Tensor, motion: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return one clip's flow and final motion. The first three arguments are the clip's `ClipEncoding`."""
        from spikeline.stages.networks.raft.blocks import ClipEncoding

        iteration_count = self.iterations or self._network.settings.iterations
        clip = ClipEncoding(features, context, hidden)
        flow, motions = self._network(clip, previous_features, motion, iteration_count)
        return flow, motions[-1]

    def _compute_flows(self, intervals: Intervals, state: State) -> Tensor:
        """Return the flow of each clip in `intervals`, as (clip, y, x, 2), and update `state`."""
        if self._network.settings.reads == "spikes":
            sequence = intervals.spikes.between(intervals.readouts[0], intervals.readouts[-1]).tensor(self._device)
        else:
            sequence = intervals.rates(self._device)
        return self._run_network(sequence, state).permute(0, 2, 3, 1)

    def _run_network(self, sequence: Tensor, state: State) -> Tensor:
        """Return the flow of each clip in `sequence`, (read-out, y, x), as (clip, 2, y, x), and update `state`."""
        import torch

        from spikeline.stages.networks.recurrence import iterate_flow_steps, make_initial_flow_state, split_encoding

        clips = split_encoding(self._network.encode_sequence(sequence[None]), batch_size=1)
        flows = []
        if not state:  # the first clip has no predecessor, so its flow is zero and needs no step
            state.update(make_initial_flow_state(clips.pop(0)))
            flows.append(torch.zeros(1, 2, *sequence.shape[1:], device=self._device))
        flows += [flow for flow, _ in iterate_flow_steps(self._cuda_graph_step, clips, state)]
        return torch.cat(flows)
