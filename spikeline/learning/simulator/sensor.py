"""The sensor model of SSMT's eq. 1: Poisson light, integrate-and-fire pixels and a clocked read-out."""

from __future__ import annotations

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

from spikeline.core.compile_cache import compile_cached

# From this many photons per spike on, Poisson counts are drawn from their normal limit, which is ten times faster.
MIN_PHOTONS_FOR_NORMAL_LIMIT = 100
DEFAULT_GAIN = 0.6  # the firing rate of white in the REDS benchmark, in spikes per read-out
MAX_HOT_PIXEL_RATE = 0.2  # the most that a hot pixel adds, in spikes per read-out
CHANNEL_WIDTH = 50  # adjacent columns that share a read-out channel


class Noise(BaseModel):
    """The noise sources of a sensor. The default is an ideal sensor, which has only the clock's quantization noise."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    photons: float = Field(default=0, ge=0, description="photons per spike; 0 disables shot noise")
    fixed_pattern: float = Field(default=0, ge=0, le=0.5, description="standard deviation of the pixels' gains")
    dark_current: float = Field(default=0, ge=0, le=1, description="mean spikes per read-out in the dark")
    hot_pixels: float = Field(default=0, ge=0, le=1, description="fraction of the pixels that are hot")
    dead_pixels: float = Field(default=0, ge=0, le=1, description="fraction of the pixels that never fire")
    seams: float = Field(default=0, ge=0, le=0.5, description="standard deviation of the read-out channels' gains")


NO_NOISE = Noise()


class Sensor:
    """An integrate-and-fire pixel array. It has never run on a GPU.

    Attributes:
        gain: The firing rate of white, in spikes per read-out.
        mean_dark_rate: The mean dark current, in spikes per read-out.
        charge: float32 (y, x), as a fraction of the threshold. It persists between calls of `integrate_light`.
    """

    def __init__(self, shape: tuple[int, int], *, gain: float, noise: Noise, seed: int, device: str = "cpu") -> None:
        """Draw the initial charge and the fixed noise of each pixel.

        Args:
            shape: The height and width.
            gain: The firing rate of white, in spikes per read-out.
            noise: The noise sources.
            seed: Seeds the initial charge and all noise.
            device: "cpu" or "cuda".
        """
        self.gain, self.mean_dark_rate, self._photons = gain, noise.dark_current, noise.photons
        self._generator = torch.Generator(device).manual_seed(seed)
        self.charge, dark_level, hot_selector, hot_level = torch.rand(
            4, *shape, generator=self._generator, device=device
        )
        gain_deviation = torch.randn(shape, generator=self._generator, device=device)
        self._pixel_gains = gain * (1 + noise.fixed_pattern * gain_deviation).clamp(min=0)
        self._dark_rates = 2 * noise.dark_current * dark_level + MAX_HOT_PIXEL_RATE * hot_level * (
            hot_selector < noise.hot_pixels
        )
        if noise.seams:
            deviations = torch.randn(shape[1] // CHANNEL_WIDTH + 2, generator=self._generator, device=device)
            channel_indices = (torch.arange(shape[1], device=device) + seed % CHANNEL_WIDTH) // CHANNEL_WIDTH
            self._pixel_gains *= (1 + noise.seams * deviations[channel_indices]).clamp(min=0)
        is_alive = hot_selector < 1 - noise.dead_pixels
        self._pixel_gains *= is_alive
        self._dark_rates *= is_alive

    def integrate_light(self, light: Tensor) -> Tensor:
        """Integrate `light`, float32 (read-out, y, x) with 1 for white, and return bool spikes of that shape."""
        currents = self._compute_current(light)
        if self._photons >= MIN_PHOTONS_FOR_NORMAL_LIMIT:
            shot_noise = torch.randn(light.shape, generator=self._generator, device=light.device)
            currents.addcmul_(currents.sqrt(), shot_noise, value=self._photons**-0.5)
        elif self._photons:
            currents = torch.poisson(currents * self._photons, self._generator) / self._photons
        spikes = torch.empty(light.shape, dtype=torch.bool, device=light.device)
        if light.is_cpu:
            _fire_pixels(currents.flatten(1).numpy(), self.charge.view(-1).numpy(), spikes.flatten(1).numpy())
        else:
            fire_pixels_with_torch(currents, self.charge, spikes)
        return spikes

    def predict_spike_times(self, light: Tensor, direction: int) -> Tensor:
        """Return each pixel's two nearest spikes if the light were constant and had no shot noise.

        Args:
            light: (y, x), 1 for white.
            direction: 1 for the next two spikes, -1 for the previous two.

        Returns:
            int64 (2, y, x), nearest first: read-outs relative to the next one to be exposed.
        """
        thresholds = torch.stack([(direction + 1) // 2 + direction * rank - self.charge for rank in range(2)])
        return (thresholds / self._compute_current(light).clamp(1e-9, 1)).ceil_().long() - 1

    def _compute_current(self, light: Tensor) -> Tensor:
        return torch.addcmul(self._dark_rates, light, self._pixel_gains)


def fire_pixels_with_torch(currents: Tensor, charge: Tensor, spikes: Tensor) -> None:
    """Add each read-out of `currents` to `charge`, and write to `spikes` which pixels reach the threshold."""
    for current, fired in zip(currents, spikes, strict=True):
        torch.ge(charge.add_(current), 1, out=fired)
        # The spike flag is one bit, so a pixel that crosses the threshold twice in a read-out loses a spike.
        charge.frac_()


@compile_cached(nogil=True)
def _fire_pixels(currents: np.ndarray, charge: np.ndarray, spikes: np.ndarray) -> None:
    """Compute `fire_pixels_with_torch` on a CPU, for arrays with one pixel axis."""
    for readout in range(len(currents)):
        for pixel in range(len(charge)):
            total = charge[pixel] + currents[readout, pixel]
            spikes[readout, pixel], charge[pixel] = total >= 1, total - np.trunc(total)
