"""The `fast` stage: means of the rate along the motion, blended by a small network."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, ClassVar

from spikeline.core.series import IMAGE, INTERVALS, Kind
from spikeline.stages.base import ClipStage, Context
from spikeline.stages.data.frames import Frames
from spikeline.stages.data.spikes import Intervals
from spikeline.stages.learned.base import NetworkStage
from spikeline.stages.networks.fast.settings import BLOCK_LENGTH, INTERVAL_SPAN
from spikeline.stages.networks.settings import FastSettings
from spikeline.stages.runtime.threads import get_thread_count, partition_range

if TYPE_CHECKING:
    from torch import Tensor

    from spikeline.stages.networks.fast.blend_net import BlendNet

MAX_CONCURRENT_IMAGES = 4  # on a CPU; it bounds the memory, and more workers can use further cores


class Fast(NetworkStage, ClipStage):
    """Reconstructs each image from about 100 read-outs, with classic motion compensation and a small network."""

    inputs: ClassVar[dict[str, Kind]] = {"intervals": INTERVALS}
    output = IMAGE
    architecture = FastSettings
    supports_any_stride = True
    seconds_per_pixel = 7e-7
    scratch_per_pixel = 800 * MAX_CONCURRENT_IMAGES
    gpu_bytes_per_pixel = 1150, 1200  # above the tensors of the plain torch path

    _network: BlendNet

    def build(self, settings: FastSettings) -> BlendNet:
        from spikeline.stages.networks.fast.blend_net import BlendNet

        return BlendNet(settings)

    def context(self) -> dict[str, Context]:
        return {"intervals": INTERVAL_SPAN}

    def estimate_gpu_bytes(self, pixel_count: int, batch_size: int) -> int:
        return super().estimate_gpu_bytes(pixel_count, 1)  # it computes one image at a time

    def run(self, readouts: range, intervals: Intervals) -> Frames:
        images = iterate_blended_images(self._network, readouts, intervals, self._device)
        return self.collect_frames(readouts, intervals.shape, images)


def iterate_blended_images(network: BlendNet, readouts: range, intervals: Intervals, device: str) -> Iterator[Tensor]:
    """Yield the image of `network` at each of `readouts`, as float32 (1, y, x) with padding, on `device`."""
    from spikeline.stages.networks.fast.features import iterate_features

    def iterate_images(part: range) -> Iterator[Tensor]:
        return (network(features)[:, 0] for features in iterate_features(intervals.on(device), part, device))

    yield from iterate_in_parallel(iterate_images, readouts, device)


def iterate_in_parallel(
    iterate_images: Callable[[range], Iterator[Tensor]], readouts: range, device: str
) -> Iterator[Tensor]:
    """Yield what `iterate_images(readouts)` does. On a CPU, each thread calls it for a part of `readouts`."""
    if device != "cpu":  # Never run on a GPU.
        yield from iterate_images(readouts)
        return
    import torch

    from spikeline.stages.runtime import openmp

    # Most operations on one image are too small to divide, so each thread computes whole images. Inside a parallel
    # region torch uses one thread, which also makes the rounding independent of the thread count.
    parts = _split_into_streams(readouts, thread_count := min(get_thread_count(), MAX_CONCURRENT_IMAGES))
    parts_per_thread = len(parts) // thread_count
    images: dict[int, Tensor] = {}

    @torch.inference_mode()
    def compute_partitions(start: int, stop: int) -> None:
        for part in filter(None, parts[start * parts_per_thread : stop * parts_per_thread]):
            images.update(zip(part, iterate_images(part), strict=True))

    openmp.parallel_for(compute_partitions, thread_count)
    yield from map(images.pop, readouts)


def _split_into_streams(readouts: range, thread_count: int) -> list[range]:
    """Divide `readouts` into equally many parts for each thread.

    Where the stride allows, a part's images are `BLOCK_LENGTH` apart, so that they share most of their rate blocks.
    """
    stream_count = 1 if BLOCK_LENGTH % readouts.step else BLOCK_LENGTH // readouts.step
    streams = [readouts[index::stream_count] for index in range(min(stream_count, len(readouts)))]
    part_count = thread_count // math.gcd(thread_count, len(streams))
    return [stream[start:stop] for stream in streams for start, stop in partition_range(len(stream), part_count)]
