"""The `fine_flow` stage: the flow network's estimate, refined at full resolution."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from spikeline.core.series import CLIP_LENGTH, CLIP_STRIDE, FLOW
from spikeline.stages.base import Context, State
from spikeline.stages.data.frames import Frames
from spikeline.stages.data.spikes import Intervals
from spikeline.stages.learned.base import split_readouts
from spikeline.stages.learned.flow import Flow
from spikeline.stages.optical_flow.aligned_image import compute_aligned_image
from spikeline.stages.optical_flow.concurrency import map_readouts
from spikeline.stages.optical_flow.refinement import refine_planes

if TYPE_CHECKING:
    from torch import Tensor

CLIP_RADIUS = CLIP_LENGTH // 2
NETWORK_STATE_KEYS = ("features", "motion")


class FineFlow(Flow):
    """Estimates the flow from each image to the previous one with a RAFT, and refines it at full resolution."""

    # The refinement of an item reads the images of both adjacent clips, so the network runs one clip ahead of the
    # output. Besides the network's state, `state` holds the last two `images`, the `first_flow` of the last one, and
    # `is_ahead`, which is false if the input ended before that extra clip.

    seconds_per_pixel = 6e-7

    def context(self) -> dict[str, Context]:
        ahead = CLIP_RADIUS + CLIP_STRIDE
        return {"intervals": (ahead, CLIP_RADIUS) if self.backward else (CLIP_RADIUS, ahead)}

    def run(self, readouts: range, intervals: Intervals, state: State) -> Frames:
        direction = -1 if self.backward else 1
        step, first, last = direction * CLIP_STRIDE, readouts[::direction][0], readouts[::direction][-1]
        first_new = first + step if state.get("is_ahead") else first
        is_ahead = last + step + direction * CLIP_RADIUS in intervals.readouts
        new_readouts = range(first_new, last + step * (1 + is_ahead), step)

        images, first_flows = {}, {}
        if state:
            images = {first_new - step * (1 + age): image for age, image in enumerate(state["images"][::-1])}
            first_flows = {first_new - step: state["first_flow"]}
        if new_readouts:
            for readout, (image, flow) in self._align_clips(new_readouts[::direction], intervals, state).items():
                images[readout], first_flows[readout] = image, flow
        newest = last + step * is_ahead
        last_images = np.stack([images[readout] for readout in (newest - step, newest) if readout in images])
        state.update(images=last_images, first_flow=first_flows[newest], is_ahead=is_ahead)

        def refine_item(readout: int) -> np.ndarray:
            if readout - step not in images:
                return np.zeros((*intervals.shape, 2), np.float32)
            neighbors = [images[other] for other in (readout, readout - step, readout + step) if other in images]
            return refine_planes(first_flows[readout], np.stack(neighbors)).transpose(1, 2, 0)

        return Frames.quantise(readouts, np.stack(map_readouts(refine_item, readouts, intervals.shape)), FLOW)

    def split_batches(self, readouts: range, shape: tuple[int, int]) -> list[range]:
        """Return batches of one clip. Rounding depends on the batch size, and the refinement would amplify that."""
        return split_readouts(readouts, 1)

    def _align_clips(
        self, readouts: range, intervals: Intervals, state: State
    ) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """Run the network on the clips at `readouts`, and return the result of `compute_aligned_image` for each."""
        network_state = {key: state[key] for key in NETWORK_STATE_KEYS if key in state}
        flows = super().run(readouts, intervals, network_state).stored()
        state.update(network_state)

        def align_clip(readout: int) -> tuple[np.ndarray, np.ndarray]:
            flow = np.ascontiguousarray(flows[readouts.index(readout)].transpose(2, 0, 1), np.float32)
            return compute_aligned_image(intervals, readout, flow, backward=self.backward)

        return dict(zip(readouts, map_readouts(align_clip, readouts, intervals.shape), strict=True))

    def _run_network(self, sequence: Tensor, state: State) -> Tensor:
        """Run the network at half the resolution, which takes a quarter of the work and follows faster motion."""
        import torch.nn.functional as F

        from spikeline.stages.networks.raft.blocks import FEATURE_STRIDE

        rows = sequence[:, ::2] + sequence[:, 1::2]
        halved = (rows[..., ::2] + rows[..., 1::2]) / 4
        height, width = halved.shape[1:]
        padded = F.pad(halved, (0, -width % FEATURE_STRIDE, 0, -height % FEATURE_STRIDE), "replicate")
        return F.interpolate(2 * super()._run_network(padded, state), scale_factor=2)
