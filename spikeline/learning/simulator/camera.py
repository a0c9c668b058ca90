"""A simulated camera, which records a scene through a sensor."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from spikeline.core.range_set import ceil_div
from spikeline.core.series import CLIP_STRIDE
from spikeline.learning.simulator.scenes.base import GroundTruth, Scene
from spikeline.learning.simulator.sensor import Sensor
from spikeline.stages.data.spikes import Spikes
from spikeline.stages.kernels.cpu.interval_estimation import INTERVAL_CONTEXT

BLOCK_PIXELS = 2**19  # pixels exposed per call on a CPU, few enough to stay in its cache
MAX_SAMPLE_SPACING = 0.7  # pixels that the scene moves between two samples of one exposure
MAX_EXPOSURE_SAMPLES = 8


def _pack_spikes(spikes: Tensor) -> np.ndarray:
    return np.packbits(spikes.cpu().numpy(), axis=-1, bitorder="little")


@dataclass
class Camera:
    """A sensor that records `scene` sequentially, from read-out `next_readout` on.

    Read-out t holds the light of the time interval (t - 1, t]. The ground truth of read-out t shows the instant t.

    Attributes:
        speed: The scene's speed in pixels per read-out, which determines the number of samples of each exposure.
    """

    scene: Scene
    sensor: Sensor
    next_readout: int = 0
    speed: float = 0

    def record_spikes(self, readout_count: int) -> Spikes:
        """Record the next `readout_count` read-outs, and advance `next_readout`."""
        readouts, charge = range(self.next_readout, self.next_readout + readout_count), self.sensor.charge
        block_length = max(1, BLOCK_PIXELS * (64 if charge.is_cuda else 1) // charge.numel())
        blocks = [
            _pack_spikes(self.sensor.integrate_light(self._expose_readouts(readouts[offset : offset + block_length])))
            for offset in range(0, readout_count, block_length)
        ]
        self.next_readout += readout_count
        return Spikes(readouts, np.concatenate(blocks), charge.shape[1])

    def record_with_context(self, readouts: range, *, starts_recording: bool, ends_recording: bool) -> Spikes:
        """Record `readouts`, and add `extrapolate_spikes` on each side that is not an end of the recording."""
        self.next_readout = readouts.start
        parts = [] if starts_recording else [self.extrapolate_spikes(-1)]
        parts.append(self.record_spikes(len(readouts)))
        return Spikes.join(parts if ends_recording else [*parts, self.extrapolate_spikes(1)])

    def _expose_readouts(self, readouts: range) -> Tensor:
        """Return the mean light of each of `readouts`, float32 (read-out, y, x), by the midpoint rule."""
        sample_count = min(max(1, math.ceil(self.speed / MAX_SAMPLE_SPACING)), MAX_EXPOSURE_SAMPLES)
        first, *others = (
            self.scene.render_light(np.asarray(readouts) - (index + 0.5) / sample_count)
            for index in range(sample_count)
        )
        return sum(others, first) / sample_count if others else first

    def extrapolate_spikes(self, direction: int) -> Spikes:
        """Predict the spikes next to `next_readout` that intervals depend on, assuming constant light.

        Args:
            direction: -1 for the `INTERVAL_CONTEXT` read-outs before `next_readout`, 1 for those from it on.

        Returns:
            Only each pixel's two spikes nearest to `next_readout`, since no other affects an interval on the other side
                of it.
        """
        start, nearest_readout = (
            (self.next_readout, self.next_readout - 1)
            if direction > 0
            else (self.next_readout - INTERVAL_CONTEXT, self.next_readout)
        )
        light = self.scene.render_light([nearest_readout])[0]
        times = self.sensor.predict_spike_times(light, direction).cpu().numpy() + (self.next_readout - start)
        rank, y, x = np.nonzero((times >= 0) & (times < INTERVAL_CONTEXT))
        packed = np.zeros((INTERVAL_CONTEXT, light.shape[0], ceil_div(light.shape[1], 8)), np.uint8)
        np.bitwise_or.at(packed, (times[rank, y, x], y, x // 8), (1 << x % 8).astype(np.uint8))
        return Spikes(range(start, start + INTERVAL_CONTEXT), packed, light.shape[1])

    def render_ground_truth(self, readouts: range) -> GroundTruth:
        """Render the scene's ground truth at `readouts`, with the image in spikes per read-out.

        The image is the firing rate of an average pixel, so it includes the mean dark current.
        """
        ground_truth = self.scene.render_ground_truth(readouts)
        rates = ground_truth.image * self.sensor.gain + self.sensor.mean_dark_rate
        return ground_truth._replace(image=torch.clamp(rates, max=1))

    def iter_spikes(self, stop: int) -> Iterator[Spikes]:
        """Record up to read-out `stop`, and yield `CLIP_STRIDE` read-outs at a time."""
        while self.next_readout < stop:
            yield self.record_spikes(min(CLIP_STRIDE, stop - self.next_readout))
