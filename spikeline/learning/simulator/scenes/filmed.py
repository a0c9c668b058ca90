"""Random scenes that are made from single frames or short videos, as public benchmarks make theirs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from spikeline.core.series import CLIP_STRIDE
from spikeline.learning.simulator.sampler import RandomSampler
from spikeline.learning.simulator.scenes.base import GroundTruth, Times
from spikeline.learning.simulator.scenes.interpolation import estimate_flow, interpolate_frames
from spikeline.learning.simulator.scenes.photograph import SceneAppearance, build_photograph_scene
from spikeline.learning.simulator.scenes.textures import generate_smooth_noise
from spikeline.learning.simulator.scenes.warped_still import WarpedSide, WarpedStillScene
from spikeline.stages.networks.warping import warp_image

BORDER_PIXELS = 32  # beyond each edge of the sensor, for content that moves into view
# The probabilities that the light before the key read-out, after it, or on neither side comes from another image.
STALE_SIDE_PROBABILITIES = (0.55, 0.3, 0.15)
MIN_READOUTS_PER_FRAME = 12


@dataclass
class VideoClip:
    """Consecutive frames, each float32 (y, x) from 0 to 1. The flow between them is estimated once, on first use."""

    frames: Sequence[np.ndarray]
    _flows: dict[int, Tensor] = field(default_factory=dict)

    def get_frame(self, index: int) -> Tensor:
        """Return the frame at `index`, float32 (y, x)."""
        return torch.from_numpy(self.frames[index])

    def get_flow(self, first_index: int, second_index: int) -> Tensor:
        """Return the displacement between two adjacent frames, (1, 2, y, x), on the grid halfway between them."""
        if (index := min(first_index, second_index)) not in self._flows:
            self._flows[index] = estimate_flow(self.get_frame(index), self.get_frame(index + 1)).half()
        return self._flows[index].float() * (second_index - first_index)


class VideoCrop:
    """A random crop of a random clip, flipped at random, with a border around the sensor's frame."""

    def __init__(self, clips: Sequence[VideoClip], shape: tuple[int, int], sampler: RandomSampler, device: str) -> None:
        self.clip, self._device = clips[sampler.sample_index(len(clips))], device
        self._flipped_axes = [axis for axis in (-2, -1) if sampler.sample_bernoulli(0.5)]
        self._gamma = sampler.sample_log_uniform(0.75, 1.4)
        self._indices = []
        for side, frame_side in zip(shape, self.clip.frames[0].shape, strict=True):
            start = sampler.sample_index(max(1, frame_side - side + 1)) - BORDER_PIXELS
            self._indices.append(torch.arange(start, start + side + 2 * BORDER_PIXELS).clamp(0, frame_side - 1))

    def get_frame(self, index: int) -> Tensor:
        """Return the crop of `VideoClip.get_frame`."""
        return self._crop_planes(self.clip.get_frame(index)) ** self._gamma

    def get_flow(self, first_index: int, second_index: int) -> Tensor:
        """Return the crop of `VideoClip.get_flow`."""
        flow = self._crop_planes(self.clip.get_flow(first_index, second_index))
        for axis in self._flipped_axes:
            flow[:, -1 - axis].neg_()
        return flow

    def _crop_planes(self, planes: Tensor) -> Tensor:
        return planes[..., self._indices[0][:, None], self._indices[1]].flip(self._flipped_axes).to(self._device)


class InterpolatedVideoScene:
    """A `Scene` that plays a `VideoCrop` forward and backward without end, interpolated along its flow."""

    def __init__(self, video: VideoCrop, period: int, phase: int) -> None:
        """Show a frame every `period` read-outs. Read-out 0 is `phase` read-outs after the first frame."""
        self._video, self._period, self._phase = video, period, phase

    def render_light(self, times: Times) -> Tensor:
        parts = []
        for index, group in groupby((np.asarray(times) + self._phase) / self._period, np.floor):
            pair = self._get_frame_pair(int(index))
            flow = self._video.get_flow(*pair)
            fractions = torch.tensor(list(group)).to(flow) - index
            first, second = map(self._video.get_frame, pair)
            parts.append(interpolate_frames(first, second, flow, fractions))
        return _crop_border(torch.cat(parts))

    def render_ground_truth(self, readouts: range) -> GroundTruth:
        flows = []
        for readout in readouts:
            indices = (np.arange(readout - CLIP_STRIDE, readout) + self._phase) // self._period
            steps = [
                self._video.get_flow(*self._get_frame_pair(int(index))) * (-count / self._period)
                for index, count in zip(*np.unique(indices, return_counts=True), strict=True)
            ]
            flows.append(torch.cat(steps).sum(0))
        return GroundTruth(self.render_light(readouts), _crop_border(torch.stack(flows)))

    def _get_frame_pair(self, index: int) -> tuple[int, int]:
        last = len(self._video.clip.frames) - 1
        return abs((index + last) % (2 * last) - last), abs((index + 1 + last) % (2 * last) - last)


def build_warped_photograph(
    photographs: Sequence[np.ndarray],
    shape: tuple[int, int],
    appearance: SceneAppearance,
    key_readout: int,
    sampler: RandomSampler,
    device: str,
) -> WarpedStillScene:
    """Build a scene that warps a photograph, with a camera pan, one object and the errors of an estimated flow."""
    padded_shape = shape[0] + 2 * BORDER_PIXELS, shape[1] + 2 * BORDER_PIXELS
    clean_still = build_photograph_scene(photographs, padded_shape, appearance, sampler, device).render_light([0])[0]
    speed, grain = appearance.speed, sampler.sample_log_uniform(0.001, 0.02)

    def generate_noise(cell_size: float) -> Tensor:
        cells = int(padded_shape[0] / cell_size) + 2, int(padded_shape[1] / cell_size) + 2
        return generate_smooth_noise(sampler.rng, padded_shape, cells).to(device)

    def add_grain(image: Tensor) -> Tensor:
        return (image + grain * generate_noise(sampler.sample_log_uniform(1, 2))).clamp(0, 1)

    object_mask = (6 * (generate_noise(60) - sampler.sample_uniform(0.2, 2.5))).sigmoid()
    velocity = sampler.sample_vector(speed) + object_mask * sampler.sample_vector(speed * sampler.sample_uniform(0, 1))
    flow_error = speed * sampler.sample_log_uniform(0.02, 0.2)
    still = add_grain(clean_still)
    images = [still, still]
    if (stale_side := sampler.rng.choice(3, p=STALE_SIDE_PROBABILITIES)) < 2:
        # Warping bilinearly and then back blurs each pixel by the fractional part of its displacement.
        offset = torch.stack([generate_noise(60), generate_noise(60)])[None] + sampler.sample_uniform(0, 1)
        shifted = warp_image(add_grain(clean_still)[None, None], offset, "bicubic")
        images[stale_side] = warp_image(shifted, -offset)[0, 0].clamp(0, 1)
    before, after = (
        WarpedSide(
            image,
            velocity
            + sampler.sample_vector(speed * sampler.sample_uniform(0, 0.35))
            + flow_error * torch.complex(generate_noise(25), generate_noise(25)),
        )
        for image in images
    )
    return WarpedStillScene(still, (before, after), key_readout, shape)


def build_warped_video_frame(
    video: VideoCrop, shape: tuple[int, int], speed: float, key_readout: int, sampler: RandomSampler
) -> WarpedStillScene:
    """Build a scene that warps a frame along the flow to its neighbors, at up to `speed` pixels per read-out."""
    index, direction = 1 + sampler.sample_index(len(video.clip.frames) - 2), 2 * sampler.sample_index(2) - 1
    neighbor_indices = index - direction, index + direction
    halfway_flows = (video.get_flow(index, neighbor_index) for neighbor_index in neighbor_indices)
    flows = [warp_image(flow, flow / 2) for flow in halfway_flows]
    frame_rate = min(speed / (torch.cat(flows).norm(dim=1).mean().item() + 1e-6), 1 / MIN_READOUTS_PER_FRAME)
    still = video.get_frame(index)
    images = [still, still]
    if (stale_side := sampler.rng.choice(3, p=STALE_SIDE_PROBABILITIES)) < 2:
        neighbor = warp_image(video.get_frame(neighbor_indices[stale_side])[None, None], flows[stale_side])
        error = F.avg_pool2d((neighbor - still).abs(), 5, 1, 2, count_include_pad=False)
        # Where the flow fails, the neighbor shows other content, which no resampling of the still would.
        images[stale_side] = neighbor.lerp(still, (error * 25 - 1).clamp(0, 1))[0, 0]
    before, after = (
        WarpedSide(image, torch.complex(*flow[0]) * (sign * frame_rate))
        for image, flow, sign in zip(images, flows, (-1, 1), strict=True)
    )
    return WarpedStillScene(still, (before, after), key_readout, shape)


def _crop_border(images: Tensor) -> Tensor:
    return images[..., BORDER_PIXELS:-BORDER_PIXELS, BORDER_PIXELS:-BORDER_PIXELS]
