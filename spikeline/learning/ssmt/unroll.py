"""Unrolling of the reconstruction networks over a batch of training sequences, with the stages' recurrences."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spikeline.core.series import CLIP_LENGTH
from spikeline.learning.ssmt.batch import SSMTBatch
from spikeline.learning.ssmt.simulated_dataset import SamplingOptions
from spikeline.stages.networks.clip_features import bin_rates
from spikeline.stages.networks.fast.blend_net import BlendNet
from spikeline.stages.networks.fast.features import Features
from spikeline.stages.networks.raft.blocks import ClipEncoding
from spikeline.stages.networks.raft.flow_net import FlowNet
from spikeline.stages.networks.recurrence import (
    iterate_flow_steps,
    iterate_memory_steps,
    make_initial_flow_state,
    split_encoding,
)
from spikeline.stages.networks.ssmt.memory_net import AdditiveMemory, MemoryNet, MemoryOutput, stack_context
from spikeline.stages.networks.ssmt.review import ReviewInputs
from spikeline.stages.networks.warping import warp_image

type Networks = nn.ModuleDict | Mapping[str, nn.Module]  # any of "first", "initial", "flow" and "transfer"
type MemoryNetwork = MemoryNet | AdditiveMemory

MAX_MOTION_CELLS = 6  # the motion in the state is clamped, so that a diverged value does not corrupt the next batch


@dataclass
class Predictions:
    """The networks' outputs. Each tensor is (example, clip, channel, y, x), and is absent if its network is.

    Attributes:
        initial: The image of each clip alone, in spikes per read-out.
        offsets: The alignment offsets of the earlier and of the later subclip, in pixels.
        flow: The flow to the previous clip, in pixels.
        iteration_flows: The motion after each iteration of the flow network, at 1/8 resolution, in cells.
        image: The image with memory, in spikes per read-out.
        refined_flow: The flow that the memory was warped with, in pixels.
        review_inputs: For each clip, the detached inputs of the review head. These have no clip dimension.
    """

    initial: Tensor | None = None
    offsets: list[Tensor] = field(default_factory=list)
    flow: Tensor | None = None
    iteration_flows: list[Tensor] = field(default_factory=list)
    image: Tensor | None = None
    refined_flow: Tensor | None = None
    review_inputs: list[ReviewInputs] = field(default_factory=list)


def needs_features(networks: Networks) -> bool:
    """Return whether any of `networks` reads `SSMTBatch.features`."""
    return any(isinstance(network, BlendNet) for network in networks.values())


def perturb_state(networks: Networks, batch: SSMTBatch, state: dict[str, Tensor], sampling: SamplingOptions) -> Tensor:
    """Perturb the recurrent state, so that the networks learn to discard it after a scene cut or a change of light.

    Without this, the previous scene remains visible after a cut.

    Args:
        networks: The networks by name.
        batch: The batch that will continue from `state`.
        state: With probability `sampling.light_jumps`, an example's images in `state["memory"]` are scaled in place by
            a factor of 0.1 to 10.
        sampling: The probabilities.

    Returns:
        The `valid_mask` for `unroll_networks`. It is 1 for the examples that continue a scene, and for a fraction
        `sampling.cuts` of the new scenes.
    """
    cut_draws, light_draws, scale_draws = torch.rand(3, *batch.gain.shape, device=batch.gain.device)
    if "memory" in state:
        images = state["memory"][:, : cast("MemoryNetwork", networks["transfer"]).image_channels]
        scaled_images = (images * 10 ** (2 * scale_draws - 1)).clamp(0, 1)
        images.copy_(torch.where(light_draws < sampling.light_jumps, scaled_images, images))
    return torch.maximum(batch.is_continuation, (cut_draws < sampling.cuts) * float(bool(state)))


def unroll_networks(
    networks: Networks,
    batch: SSMTBatch,
    state: dict[str, Tensor],
    valid_mask: Tensor,
    *,
    motion_noise: float = 0,
    detach_flow: bool = False,
    true_flow_fraction: float = 0,
) -> Predictions:
    """Run the networks on every clip of `batch`, in time order.

    Args:
        networks: The networks by name. "transfer" requires "initial" and "flow". If "first" is present, it replaces
            "initial" for the first image that the memory reads in each new sequence.
        batch: The sequences.
        state: The recurrent state after the previous batch, or an empty dict. It is updated with detached tensors.
        valid_mask: Shape (example, 1, 1, 1): 1 for examples that continue from `state`, and 0 for the others.
        motion_noise: The scale of the noise that is added to the motion memory before each clip, in cells.
        detach_flow: Whether to keep the gradient of the images from reaching the flow network.
        true_flow_fraction: The fraction of the examples whose memory receives `imitate_refined_flow` of the true flow.
    """
    predictions = Predictions()
    if "initial" in networks:
        images, offsets = _compute_first_images(networks["initial"], batch)
        predictions.initial, *predictions.offsets = (
            tensor.unflatten(0, (len(batch.rates), -1)) for tensor in (images, *offsets)
        )
    if "flow" in networks:
        predictions.flow, *predictions.iteration_flows = _unroll_flow(
            cast("FlowNet", networks["flow"]), batch, state, valid_mask, motion_noise
        )
    if "transfer" in networks:
        assert predictions.initial is not None
        assert predictions.flow is not None
        initial, flow = predictions.initial, predictions.flow.detach() if detach_flow else predictions.flow
        if true_flow_fraction and batch.flows is not None:
            is_replaced = torch.rand_like(valid_mask)[..., None] < true_flow_fraction
            flow = torch.where(is_replaced, imitate_refined_flow(batch.flows), flow)
        if "first" in networks:
            first_clip = batch._replace(
                spikes=batch.spikes[:, :CLIP_LENGTH], rates=batch.rates[:, :CLIP_LENGTH], features=batch.features[:, :1]
            )
            first_image, _ = _compute_first_images(networks["first"], first_clip)
            initial = torch.cat([first_image.lerp(initial[:, 0], valid_mask)[:, None], initial[:, 1:]], 1)
        predictions.image, predictions.refined_flow, predictions.review_inputs = _unroll_memory(
            cast("MemoryNetwork", networks["transfer"]), batch, initial, flow, state, valid_mask
        )
    return predictions


def _compute_first_images(network: nn.Module, batch: SSMTBatch) -> tuple[Tensor, list[Tensor]]:
    """Return the images of a network of the stage `initial`, and its alignment offsets, as (example * clip, ...)."""
    if isinstance(network, BlendNet):
        return network(Features.from_planes(batch.features.flatten(0, 1))), []
    return network(batch.spikes, batch.rates)[:2]


def imitate_refined_flow(true_flows: Tensor) -> Tensor:
    """Add the errors of the flow refinement to `true_flows`, (example, clip, 2, y, x): shifted outlines and noise.

    The refinement itself needs whole frames and a CPU.
    """
    flows = true_flows.flatten(0, 1)
    outline_shift, noise = (
        F.interpolate(torch.randn_like(flows[..., ::8, ::8]), flows.shape[2:], mode="bilinear") for _ in range(2)
    )
    noise_level = 0.01 + 0.3 * torch.rand_like(flows[:, :1, :1, :1]) ** 3  # pixels
    return (warp_image(flows, 2.5 * outline_shift) + noise_level * noise).view_as(true_flows)


def _unroll_flow(
    network: FlowNet, batch: SSMTBatch, state: dict[str, Tensor], valid_mask: Tensor, motion_noise: float
) -> list[Tensor]:
    """Return the flow, followed by the motion after each iteration."""

    def step(
        features: Tensor, context: Tensor, hidden: Tensor, previous_features: Tensor, motion: Tensor
    ) -> tuple[Tensor, ...]:
        # A network whose motion memory is always correct learns to copy it, and then drifts on long recordings.
        if motion_noise:
            noise = torch.randn_like(motion[..., :1, :1]) + torch.randn_like(motion) / 3
            motion = motion + motion_noise * noise * torch.rand_like(valid_mask) ** 3
        clip = ClipEncoding(features, context, hidden)
        previous_features = _match_compiled_input(previous_features, features)
        flow, motions = network(clip, previous_features, motion.contiguous(), network.settings.iterations)
        return flow, *motions

    sequences = batch.spikes if network.settings.reads == "spikes" else batch.rates
    clips = split_encoding(network.encode_sequence(sequences), len(sequences))
    flow_state = make_initial_flow_state(clips[0]) | state
    outputs = list(iterate_flow_steps(step, clips, flow_state, valid_mask))
    state["features"] = flow_state["features"].detach().nan_to_num().contiguous()
    state["motion"] = flow_state["motion"].nan_to_num().clamp(-MAX_MOTION_CELLS, MAX_MOTION_CELLS).contiguous()
    return [torch.stack(tensors, 1) for tensors in zip(*outputs, strict=True)]


def _unroll_memory(
    network: MemoryNetwork,
    batch: SSMTBatch,
    initial: Tensor,
    flow: Tensor,
    state: dict[str, Tensor],
    valid_mask: Tensor,
) -> tuple[Tensor, Tensor, list[ReviewInputs]]:
    """Return the images, the refined flow and the inputs of the review head."""

    def step(initial: Tensor, bins: Tensor, flow: Tensor, memory: Tensor, *others: Tensor) -> MemoryOutput:
        return network(initial, bins, flow, _match_compiled_input(memory, initial), *others)

    bins = bin_rates(batch.rates).unflatten(0, initial.shape[:2])
    context = stack_context(batch.static_means, initial[:, 1:]) if network.settings.look_ahead else None
    memory_state = {"memory": state["memory"] * valid_mask} if "memory" in state else {}
    images, refined_flows, review_inputs = [], [], []
    for output in iterate_memory_steps(
        step, initial, bins, flow, memory_state, valid_mask, state_channels=network.state_channels, context=context
    ):
        images.append(output.memory[:, :1])
        refined_flows.append(output.flow)
        if output.review_inputs is not None:
            review_inputs.append(output.review_inputs)
    state["memory"] = memory_state["memory"].detach().nan_to_num().contiguous()
    return torch.stack(images, 1), torch.stack(refined_flows, 1), review_inputs


def _match_compiled_input(state_tensor: Tensor, reference: Tensor) -> Tensor:
    """Make `state_tensor` contiguous, and require its gradient if `reference` requires one.

    The state at a batch's first clip has other strides than at later clips, and no gradient. Either difference would
    make `torch.compile` compile the network again.
    """
    state_tensor = state_tensor.contiguous()
    return state_tensor if state_tensor.requires_grad else state_tensor.detach().requires_grad_(reference.requires_grad)
