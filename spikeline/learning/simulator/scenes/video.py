"""A video, or a directory of frames, as a scene."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from spikeline.core.series import CLIP_STRIDE
from spikeline.errors import InputError
from spikeline.learning.simulator.scenes.base import GroundTruth, Times
from spikeline.learning.simulator.scenes.interpolation import estimate_flow, interpolate_frames
from spikeline.storage.filesystem.location import Location

if TYPE_CHECKING:
    from av import VideoFrame

# Frames stay cached for this many read-outs, because an image's ground truth is rendered after its spikes.
CACHED_READOUTS = 2 * CLIP_STRIDE


def iter_video_frames(file: Location, *, color: bool = False) -> Iterator[np.ndarray]:
    """Yield the frames of the video `file`: float32 (y, x), or with `color` (RGB, y, x), from 0 to 1."""
    for frame in _decode_video(file):
        values = np.rot90(frame.to_ndarray(format="rgb24" if color else "gray"), round(frame.rotation / 90))
        yield (np.moveaxis(values, -1, 0) if color else values).astype(np.float32) / 255


def count_video_frames(file: Location, max_count: int | None) -> int:
    """Count the frames of `file`, up to `max_count`, by decoding: a container's count is often missing or wrong."""
    count = 0
    for count, _ in enumerate(_decode_video(file), 1):
        if count == max_count:
            break
    return count


def _decode_video(file: Location) -> Iterator[VideoFrame]:
    import av  # imported lazily, because only videos need it

    try:
        # A playlist can refer to other files or URLs. The whitelist prevents opening them.
        with file.open() as data, av.open(data, "r", options={"protocol_whitelist": "none"}) as container:
            if not container.streams.video:
                raise InputError(f"{file} holds no video")
            yield from container.decode(video=0)
    except (av.FFmpegError, OSError) as error:
        raise InputError(f"cannot read {file} as a video: {error.strerror}") from None


class VideoScene:
    """A `Scene` that interpolates video frames. It caches only a few, so read-outs must be rendered in order."""

    def __init__(self, frames: Iterator[np.ndarray], shape: tuple[int, int], period: int, device: str = "cpu") -> None:
        """Create the scene.

        Args:
            frames: The frames, each float32 (y, x), 0 to 1. If they are (RGB, y, x), the light has that axis too.
            shape: The sensor's height and width.
            period: Read-outs per frame. Frame k is the scene at read-out k * `period`.
            device: "cpu" or "cuda".
        """
        self._frames, self._shape, self._period, self._device = enumerate(frames), shape, period, device
        self._cached_frames: dict[int, Tensor] = {}
        self._cached_flows: dict[int, Tensor] = {}  # by frame index, from that frame to the next

    def render_light(self, times: Times) -> Tensor:
        clamped_times: list[float] = np.maximum(times, 0).tolist()  # the first frame is held before read-out 0
        oldest_index = (clamped_times[0] - CACHED_READOUTS) // self._period
        self._cached_frames = {index: frame for index, frame in self._cached_frames.items() if index >= oldest_index}
        self._cached_flows = {index: flow for index, flow in self._cached_flows.items() if index >= oldest_index}
        parts = []
        for index, group in groupby(clamped_times, lambda time: int(time // self._period)):
            fractions = torch.tensor([time / self._period - index for time in group], device=self._device)
            parts.append(self._interpolate_frames(index, fractions))
        return torch.cat(parts)

    def render_ground_truth(self, readouts: range) -> GroundTruth:
        return GroundTruth(self.render_light(readouts))

    def _interpolate_frames(self, index: int, fractions: Tensor) -> Tensor:
        if not fractions.any():
            return (frame := self._get_frame(index)).expand(len(fractions), *frame.shape)
        pair = self._get_frame(index), self._get_frame(index + 1)
        if index not in self._cached_flows:
            self._cached_flows[index] = estimate_flow(*(frame.mean(0) if frame.ndim == 3 else frame for frame in pair))
        return interpolate_frames(*pair, self._cached_flows[index], fractions)

    def _get_frame(self, index: int) -> Tensor:
        while index not in self._cached_frames:
            decoded_index, frame = next(self._frames)
            self._cached_frames[decoded_index] = _resize_and_crop(torch.from_numpy(frame).to(self._device), self._shape)
        return self._cached_frames[index]


def _resize_and_crop(frame: Tensor, shape: tuple[int, int]) -> Tensor:
    """Scale `frame`, (..., y, x), to cover `shape`, and crop its center."""
    scale = max(side / frame_side for side, frame_side in zip(shape, frame.shape[-2:], strict=True))
    size = [max(side, round(frame_side * scale)) for side, frame_side in zip(shape, frame.shape[-2:], strict=True)]
    scaled = F.interpolate(frame.reshape(1, -1, *frame.shape[-2:]), size, mode="bicubic", antialias=True).clamp(0, 1)
    top, left = ((frame_side - side) // 2 for side, frame_side in zip(shape, size, strict=True))
    return scaled.view(*frame.shape[:-2], *size)[..., top : top + shape[0], left : left + shape[1]]
