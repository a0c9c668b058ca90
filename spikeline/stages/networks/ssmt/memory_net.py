"""The intensity memory: eq. 8 of SSMT (Dong et al.)."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spikeline.core.series import CLIP_STRIDE
from spikeline.stages.networks.clip_features import BIN_COUNT, BIN_LENGTH, center_rates
from spikeline.stages.networks.layers import (
    Conv,
    ResidualBlock,
    check_size_multiple,
    concat_space_to_depth,
    depth_to_space,
    upsample_bilinear,
)
from spikeline.stages.networks.normalization import compute_brightness_scale, compute_ramp, compute_repair_gains
from spikeline.stages.networks.settings import MemorySettings
from spikeline.stages.networks.ssmt.flow_head import CELL_SIZE, FlowHead
from spikeline.stages.networks.ssmt.review import ReviewHead, ReviewInputs, compute_residual_features
from spikeline.stages.networks.warping import compute_target_coordinates, warp_channels, warp_image

CLAMP_MARGIN = 0.05  # images may exceed 0 and 1 by this much, so that black and saturated pixels have a gradient

# Differences between images are much smaller than the other features. Trained weights depend on these factors.
MEMORY_RESIDUAL_SCALE = 16  # multiplies the input `warped memory - initial`
BIN_RESIDUAL_SCALE = 8  # multiplies the inputs `bins - initial`, which are noisier
CORRECTION_DIVISOR = 8  # divides the output that is added to the image
# Training has few residuals beyond this range, in spikes per read-out, and the network's output there is noise.
FALLBACK_RESIDUALS = 0.42, 0.55


class MemoryOutput(NamedTuple):
    """The result of a memory network for one clip."""

    memory: Tensor  # (batch, state_channels, y, x), float32; channel 0 is the output image
    flow: Tensor  # (batch, 2, y, x), in pixels: the flow that the previous memory was warped with
    review_inputs: ReviewInputs | None = None  # detached; None without a review head


class AdditiveMemory(nn.Module):
    """Eq. 8 as published: the previous image is warped, encoded and added. It has the interface of `MemoryNet`."""

    state_channels = image_channels = 1

    def __init__(self, settings: MemorySettings) -> None:
        super().__init__()
        self.settings, width = settings, settings.width
        self.encoder = nn.Sequential(
            Conv(1, width), *(ResidualBlock(width) for _ in range(settings.blocks)), Conv(width, 1, gain=0.02)
        )

    def forward(self, initial: Tensor, bins: Tensor, flow: Tensor, memory: Tensor, valid_mask: Tensor) -> MemoryOutput:
        # The pipeline clamps `initial` between stages, so training must not depend on values outside 0 to 1.
        image = initial.clamp(0, 1) + valid_mask * self.encoder(center_rates(warp_image(memory, flow))).float() / 4
        return MemoryOutput(image.clamp(-CLAMP_MARGIN, 1 + CLAMP_MARGIN), flow)


class MemoryNet(nn.Module):
    """A gated memory that refines the flow, and also reads the clip's rates aligned along that flow.

    The memory's channels are the reviewed image (only with a review head), the unreviewed image, and the latent
    channels. The reviewed image is only an output: the next clip does not read it.
    """

    def __init__(self, settings: MemorySettings) -> None:
        super().__init__()
        self.settings = settings
        self.image_channels = 2 if settings.review else 1
        self.state_channels = self.image_channels + settings.latent
        self.flow_head = FlowHead()
        self.fuse = nn.Sequential(
            Conv(4 * (8 + settings.latent + BIN_COUNT), settings.width),
            *(ResidualBlock(settings.width) for _ in range(settings.blocks)),
            Conv(settings.width, 4 * (3 + settings.latent), gain=0.02),
        )
        self.review = None
        if settings.review:
            self.review = ReviewHead(
                feature_channels=settings.width, width=settings.review, look_ahead=settings.look_ahead
            )
        if settings.look_ahead:
            self.from_context = Conv(4 * 8, settings.width, bias=False, gain=0.05)

    def forward(
        self,
        initial: Tensor,
        bins: Tensor,
        flow: Tensor,
        memory: Tensor,
        valid_mask: Tensor,
        context: Tensor | None = None,
    ) -> MemoryOutput:
        """Update the memory with one clip.

        Args:
            initial: The image of the clip alone, (batch, 1, y, x), in spikes per read-out.
            bins: The clip's rates from `bin_rates`, (batch, BIN_COUNT, y, x).
            flow: The flow to the previous clip, (batch, 2, y, x), in pixels.
            memory: The memory after the previous clip, (batch, state_channels, y, x).
            valid_mask: Shape (batch, 1, 1, 1): 0 at the first clip of a sequence, and 1 afterwards.
            context: With `look_ahead`, one clip of the result of `stack_context`.
        """
        check_size_multiple(initial, CELL_SIZE)
        memory, scale = memory[:, self.image_channels - 1 :], torch.ones_like(initial)

        def normalize(images: Tensor) -> Tensor:
            return images if context is None else (images / scale).clamp(max=1 + CLAMP_MARGIN)

        if context is not None:
            static_means, next_image, has_next = context.split([3, 1, 1], 1)
            scale, gains = compute_brightness_scale(initial.detach()), compute_repair_gains(static_means[:, :1])
            initial, bins, static_means = initial / scale, normalize(bins * gains), normalize(static_means * gains)
        flow = self.flow_head(initial.detach(), normalize(memory[:, :1].detach()), flow) * valid_mask
        detached_flow = flow.detach()
        pixel_mask = valid_mask * _compute_in_bounds_mask(detached_flow)
        warped_memory = warp_image(memory, flow, "bicubic")  # bilinear sampling would add blur at every clip
        memory_residual = (normalize(warped_memory[:, :1]) - initial) * pixel_mask
        # The time from each bin to the clip's center, in clip strides.
        bin_ages = (BIN_COUNT // 2 - torch.arange(BIN_COUNT, device=flow.device)) * (BIN_LENGTH / CLIP_STRIDE)
        context_term = None
        if context is None:
            bin_residuals = warp_channels(bins, detached_flow, bin_ages) - initial
        else:
            next_flow = self._estimate_next_flow(initial, normalize(next_image), -detached_flow, has_next)
            next_mask = has_next * _compute_in_bounds_mask(next_flow.detach())
            next_residual = (normalize(warp_image(next_image, next_flow, "bicubic")) - initial) * next_mask
            next_flow, middle = next_flow.detach(), BIN_COUNT // 2
            earlier_bins = warp_channels(bins[:, :middle], detached_flow, bin_ages[:middle])
            later_bins = warp_channels(bins[:, middle + 1 :], next_flow, -bin_ages[middle + 1 :])
            bin_residuals = torch.cat([earlier_bins, bins[:, middle, None], later_bins], 1) - initial
            context_residuals = torch.cat([next_residual, static_means[:, :2] - initial, static_means[:, 2:]], 1)
            context_term = self.from_context(
                concat_space_to_depth(
                    context_residuals * MEMORY_RESIDUAL_SCALE,
                    next_mask,
                    scale.log() / 2,
                    (next_flow * torch.pi).sin().abs(),
                )
            )
        input_features = [
            center_rates(initial),
            memory_residual * MEMORY_RESIDUAL_SCALE,
            warped_memory[:, 1:] * pixel_mask,
            pixel_mask,
            bin_residuals * BIN_RESIDUAL_SCALE,
            (bins.mean(1, keepdim=True) - initial) * BIN_RESIDUAL_SCALE,  # the estimate for a static scene
            (detached_flow * torch.pi).sin().abs(),  # the distance from whole pixels, where the warp is exact
            torch.hypot(detached_flow[:, :1], detached_flow[:, 1:]).log1p(),
            valid_mask.expand_as(pixel_mask),
        ]
        features = self.fuse[1:-1](self.fuse[0](concat_space_to_depth(*input_features), context_term))
        prediction = depth_to_space(self.fuse[-1](features)).float()
        latent_channels = self.state_channels - self.image_channels
        correction, memory_gate, bin_weight, latent = prediction.split([1, 1, 1, latent_channels], 1)
        image = (
            initial
            + memory_gate.sigmoid() * memory_residual
            + bin_weight * bin_residuals.mean(1, keepdim=True)
            + correction / CORRECTION_DIVISOR
        )
        images, review_inputs = [image * scale], None
        if self.review is not None:
            residuals = compute_residual_features(image, initial, memory_residual, bin_residuals)
            if context is not None:
                next_candidate = next_residual + (initial - image) * next_mask
                residuals = torch.cat([residuals, next_candidate, static_means[:, :2] - image, static_means[:, 2:]], 1)
            review_inputs = ReviewInputs(images[0], scale, features, residuals)
            images.insert(0, self.review(*review_inputs))
            review_inputs = ReviewInputs(*(tensor.detach() for tensor in review_inputs))
        if context is not None:
            fallback_mask = _compute_fallback_mask(torch.cat([memory_residual, context_residuals[:, :3]], 1).detach())
            images = [image.lerp(initial * scale, fallback_mask) for image in images]
        memory = torch.cat([torch.cat(images, 1).clamp(-CLAMP_MARGIN, 1 + CLAMP_MARGIN), latent.tanh()], 1)
        return MemoryOutput(memory, flow, review_inputs)

    def _estimate_next_flow(self, image: Tensor, next_image: Tensor, flow: Tensor, has_next: Tensor) -> Tensor:
        """Refine `flow` from `image` to `next_image` twice. Where `has_next` is 0, return it unchanged."""
        image, next_image = image.detach(), next_image.detach()
        with torch.no_grad():
            first_estimate = self.flow_head(image, next_image, flow)
        return flow + (self.flow_head(image, next_image, first_estimate) - flow) * has_next


def _compute_fallback_mask(residuals: Tensor) -> Tensor:
    """Return a smooth mask, (batch, 1, y, x), that is 1 near `residuals` beyond `FALLBACK_RESIDUALS`.

    They occur where a saturated object moves fast in front of a dark one.
    """
    magnitudes = F.avg_pool2d(residuals.abs().amax(1, keepdim=True), CELL_SIZE)
    return upsample_bilinear(compute_ramp(F.max_pool2d(magnitudes, 3, 1, 1), FALLBACK_RESIDUALS), CELL_SIZE)


def stack_context(static_means: Tensor, next_images: Tensor) -> Tensor:
    """Return the `context` of `MemoryNet` for each clip of a batch of sequences, as (batch, clip, 5, y, x).

    Args:
        static_means: The result of `compute_static_means`, as (batch, clip, 3, y, x).
        next_images: The `initial` image that follows each clip, (batch, clip, 1, y, x). At the end of a recording,
            the last is absent.
    """
    context = static_means.new_zeros(*static_means.shape[:2], 5, *static_means.shape[3:])
    context[:, :, :3] = static_means
    context[:, : next_images.shape[1], 3:4] = next_images
    context[:, : next_images.shape[1], 4] = 1
    return context


def _compute_in_bounds_mask(flow: Tensor) -> Tensor:
    """Return a bool mask of shape (batch, 1, y, x) that is true where `flow` points inside the frame."""
    height, width = flow.shape[2:]
    x, y = compute_target_coordinates(flow)
    return ((x > -0.5) & (x < width - 0.5) & (y > -0.5) & (y < height - 0.5))[:, None]
