"""The recurrences of the flow and memory networks over consecutive clips, for both inference and training.

The caller supplies the step function: a stage replays a CUDA graph, and training adds noise and keeps gradients.
Each recurrence updates a `state` dict in place, so the next call continues the same sequences. The dict's keys are
stored in checkpoints.

A `valid_mask` has shape (batch, 1, 1, 1). It is 1 for a sequence that continues from `state`, and 0 for a sequence
that starts at the first clip.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from spikeline.stages.networks.raft.blocks import ClipEncoding

# (features, context, hidden, previous_features, motion) -> (flow, ..., final motion)
type FlowStep = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], tuple[Tensor, ...]]
# (initial, bins, flow, memory, valid_mask[, context]) -> (new memory, ...)
type MemoryStep[Output] = Callable[..., Output]


def split_encoding(encoding: ClipEncoding, batch_size: int) -> list[ClipEncoding]:
    """Split an `encoding` of shape (batch * clip, ...) into one of shape (batch, ...) for each clip."""
    return list(map(ClipEncoding, *(tensor.unflatten(0, (batch_size, -1)).unbind(1) for tensor in encoding)))


def make_initial_flow_state(first_clip: ClipEncoding) -> dict[str, Tensor]:
    """Return the state at the start of a sequence: the features of `first_clip`, and zero motion."""
    return {"motion": torch.zeros_like(first_clip.features[:, :2]), "features": first_clip.features}


def iterate_flow_steps(
    step: FlowStep, clips: Iterable[ClipEncoding], state: dict[str, Tensor], valid_mask: Tensor | None = None
) -> Iterator[tuple[Tensor, ...]]:
    """Estimate the flow from each clip to the previous one, starting from the previous pair's motion.

    Args:
        step: Runs `FlowNet` on one pair of clips.
        clips: The encodings, in time order.
        state: The "features" and "motion" of the clip before the first.
        valid_mask: Where it is 0, the first clip's flow and the motion that the second clip starts from are zero.
            None means all ones.

    Yields:
        The result of `step` for each clip.
    """
    for clip in clips:
        flow, *motions = step(clip.features, clip.context, clip.hidden, state["features"], state["motion"])
        motion = motions[-1].detach()
        if valid_mask is not None:
            flow, motion, valid_mask = flow * valid_mask, motion * valid_mask, None
        state.update(features=clip.features, motion=motion)
        yield flow, *motions


def iterate_memory_steps[Output: Sequence[Any]](
    step: MemoryStep[Output],
    initial: Tensor,
    bins: Tensor,
    flow: Tensor,
    state: dict[str, Tensor],
    valid_mask: Tensor,
    *,
    state_channels: int,
    context: Tensor | None = None,
) -> Iterator[Output]:
    """Update the intensity memory with each clip in turn. Channel 0 of the memory is the output image.

    Args:
        step: Runs `MemoryNet` or `AdditiveMemory` on one clip.
        initial: The image of each clip alone, (batch, clip, 1, y, x), in spikes per read-out.
        bins: The result of `bin_rates`, as (batch, clip, BIN_COUNT, y, x).
        flow: The flow from each clip to the previous one, (batch, clip, 2, y, x), in pixels.
        state: The "memory" of the clip before the first. Without that key, the memory starts as zeros.
        valid_mask: The mask for the first clip. Where it is 0, the memory must be zero.
        state_channels: The number of channels in the memory.
        context: The result of `stack_context`, for a network that looks ahead.

    Yields:
        The result of `step` for each clip.
    """
    if "memory" not in state:
        state["memory"] = initial.new_zeros(len(initial), state_channels, *initial.shape[3:])
    inputs = initial, bins, flow, *([] if context is None else [context])
    for clip_initial, clip_bins, clip_flow, *clip_context in zip(*(tensor.unbind(1) for tensor in inputs), strict=True):
        output = step(clip_initial, clip_bins, clip_flow, state["memory"], valid_mask, *clip_context)
        state["memory"], valid_mask = output[0], torch.ones_like(valid_mask)
        yield output
