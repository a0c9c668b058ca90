"""Reconstruction of an image from one clip: eq. 5 to 7 of SSMT (Dong et al.)."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from spikeline.core.series import CLIP_LENGTH, CLIP_STRIDE
from spikeline.stages.networks.clip_features import (
    SUBCLIP_LENGTH,
    SubclipFeatures,
    center_rates,
    compute_subclip_features,
    extract_windows,
)
from spikeline.stages.networks.layers import (
    Conv,
    ResidualBlock,
    check_size_multiple,
    concat_space_to_depth,
    depth_to_space,
    make_downsampling_conv,
    upsample_bilinear,
)
from spikeline.stages.networks.normalization import compute_brightness_scale, compute_repair_gains
from spikeline.stages.networks.settings import ClipSettings
from spikeline.stages.networks.ssmt.deformable import DeformableAlignment
from spikeline.stages.networks.warping import warp_packed_features

TYPICAL_RATE = 0.25  # spikes per read-out


class SubclipEncoder(nn.Module):
    """Encodes the spikes and rates of subclips as `width` channels at half resolution."""

    def __init__(self, *, width: int, block_count: int, normalize: bool) -> None:
        super().__init__()
        self.normalize = normalize
        self.layers = nn.Sequential(
            Conv(4 * 2 * SUBCLIP_LENGTH, width, 1), *(ResidualBlock(width) for _ in range(block_count))
        )

    def forward(self, spikes: Tensor, rates: Tensor) -> SubclipFeatures:
        """Encode `spikes` and `rates`, both of shape (subclip, SUBCLIP_LENGTH, y, x)."""
        check_size_multiple(rates, 4)
        guide = rates[:, SUBCLIP_LENGTH // 3 : 2 * SUBCLIP_LENGTH // 3].mean(1, keepdim=True)
        gains = scale = torch.ones_like(guide)
        if self.normalize:
            mean_rates = rates.mean(1, keepdim=True)
            gains = compute_repair_gains(mean_rates)
            scale = compute_brightness_scale(mean_rates * gains)
            gains = gains / scale
        return SubclipFeatures(self.layers(compute_subclip_features(spikes, rates, gains)), guide * gains, scale)


class FullSizeEncoder(nn.Module):
    """The published encoder: features of the spikes alone, with the rates of the central read-out as the guide."""

    def __init__(self, *, readout_count: int, width: int, block_count: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(Conv(readout_count, width), *(ResidualBlock(width) for _ in range(block_count)))

    def forward(self, spikes: Tensor, rates: Tensor) -> SubclipFeatures:
        """Encode `spikes` and `rates`, both of shape (subclip, readout_count, y, x)."""
        guide = rates[:, rates.shape[1] // 2, None]
        return SubclipFeatures(self.layers(spikes.float()), guide, torch.ones_like(guide))


class IntervalGuidedAlignment(nn.Module):
    """Eq. 5 and 6, with one offset and one mask value for each pixel."""

    def __init__(self, *, width: int) -> None:
        super().__init__()
        # One convolution, split by input. Both sides reuse the middle's term, and no concatenation is needed.
        self.from_middle = make_downsampling_conv(width, width, gain=1)
        self.from_guides = make_downsampling_conv(4 * 2, width, bias=False, gain=0.35)
        self.from_side = make_downsampling_conv(width, width, bias=False, relu=True, gain=1)
        self.estimate = nn.Sequential(
            ResidualBlock(width), ResidualBlock(width, dilation=2), ResidualBlock(width), Conv(width, 4 * 3, gain=0.05)
        )

    def forward(self, middle: SubclipFeatures, *sides: SubclipFeatures) -> tuple[list[Tensor], list[Tensor]]:
        """Return the features of each of `sides` aligned to `middle`, and its offsets, (batch, 2, y, x), in pixels."""
        middle_term = self.from_middle(middle.features)
        aligned_features, offsets = [], []
        for side in sides:
            guides = concat_space_to_depth(center_rates(side.guide), center_rates(middle.guide))
            estimate = self.estimate(self.from_side(side.features, self.from_guides(guides, middle_term)))
            offset, mask_logits = upsample_bilinear(depth_to_space(estimate), 2).split([2, 1], 1)
            offsets.append(offset * 4)
            aligned_features.append(warp_packed_features(side.features, offsets[-1], mask_logits.sigmoid() * 2))
        return aligned_features, offsets


class ClipNet(nn.Module):
    """Encodes the three subclips of a clip, aligns the outer two to the middle one, and decodes an image."""

    def __init__(self, settings: ClipSettings) -> None:
        super().__init__()
        self.split, self.full_size = settings.split, settings.full_size
        width, block_count = settings.width, settings.encoder_blocks
        self.encoder: nn.Module
        self.alignment: nn.Module | None = None
        if self.full_size:
            readout_count = SUBCLIP_LENGTH if self.split else CLIP_LENGTH
            self.encoder = FullSizeEncoder(readout_count=readout_count, width=width, block_count=block_count)
            if settings.alignment != "none":
                self.alignment = DeformableAlignment(width=width, guided=settings.alignment == "sia")
        else:
            self.encoder = SubclipEncoder(width=width, block_count=block_count, normalize=settings.normalize)
            self.alignment = IntervalGuidedAlignment(width=width)
        self.decoder = nn.Sequential(
            Conv((3 if self.split else 1) * width, width),
            *(ResidualBlock(width) for _ in range(settings.decoder_blocks)),
            Conv(width, 1 if self.full_size else 4, gain=0.02),
        )

    def forward(
        self, spikes: Tensor, rates: Tensor, first_subclip: SubclipFeatures | None = None
    ) -> tuple[Tensor, list[Tensor], SubclipFeatures]:
        """Reconstruct an image for each clip of a batch of sequences.

        Args:
            spikes: Sequences of K clips, (batch, 21 + 20 * K, y, x), with values 0 and 1.
            rates: The same shape, in spikes per read-out.
            first_subclip: The last result of the previous call, if these sequences continue its sequences. The last
                subclip of a clip is the first subclip of the next, so it need not be encoded again.

        Returns:
            The float32 images, (batch * K, 1, y, x), in spikes per read-out; the offsets of the earlier and the later
            subclips, each (batch * K, 2, y, x), in pixels (none without alignment); and each sequence's last subclip.
        """

        def encode_subclips(start: int, stop: int | None = None) -> SubclipFeatures:
            return self.encoder(
                extract_windows(spikes[:, start:stop], SUBCLIP_LENGTH),
                extract_windows(rates[:, start:stop], SUBCLIP_LENGTH),
            )

        if not self.split:
            clips = self.encoder(extract_windows(spikes, CLIP_LENGTH), extract_windows(rates, CLIP_LENGTH))
            return self._decode_images(clips.features, clips), [], clips
        first_subclip = first_subclip or encode_subclips(0, SUBCLIP_LENGTH)
        middle, later = encode_subclips(CLIP_STRIDE // 2), encode_subclips(CLIP_STRIDE)
        earlier = SubclipFeatures(*(_shift_sequences(*pair) for pair in zip(first_subclip, later, strict=True)))
        sides, offsets = (earlier.features, later.features), []
        if self.alignment:
            sides, offsets = self.alignment(middle, earlier, later)
        images = self._decode_images(torch.cat([sides[0], middle.features, sides[1]], 1), middle)
        clip_count = len(images) // len(rates)
        last_subclip = SubclipFeatures(*(tensor[clip_count - 1 :: clip_count] for tensor in later))
        return images, offsets, last_subclip

    def _decode_images(self, features: Tensor, middle: SubclipFeatures) -> Tensor:
        residual = self.decoder(features)
        if self.full_size:
            return TYPICAL_RATE + residual.float() / 4
        return (middle.guide + depth_to_space(residual).float() / 4) * middle.scale


def _shift_sequences(first_items: Tensor, sequences: Tensor) -> Tensor:
    """Prepend `first_items`, (batch, ...), to `sequences`, (batch * K, ...), and drop each sequence's last item."""
    if len(first_items) == len(sequences):
        return first_items
    pairs = zip(first_items.split(1), sequences.chunk(len(first_items)), strict=True)
    return torch.cat([items for first_item, sequence in pairs for items in (first_item, sequence[:-1])])
