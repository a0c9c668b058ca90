"""The motion of a flat image relative to the camera. Points and vectors are complex numbers, x + iy, in pixels."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from spikeline.core.series import CLIP_STRIDE

MAX_LOG_ZOOM = 0.4


@dataclass(frozen=True)
class Oscillation:
    """A sinusoidal motion, which keeps a scene in bounds at any length."""

    speed: complex = 0  # the peak velocity, per read-out
    frequency: float = 1  # radians per read-out
    phase: float = 0

    def compute_displacement(self, times: np.ndarray) -> np.ndarray:
        """Return the complex displacement at each of `times`, which are read-outs."""
        return complex(self.speed) / self.frequency * np.sin(self.frequency * times + self.phase)


@dataclass(frozen=True)
class Motion:
    """A time-dependent map from frame coordinates to image coordinates. Each has its origin at its center."""

    pose: complex = 1  # scale (image pixels per frame pixel) and rotation
    origin: complex = 0  # the image point at the frame's center
    velocity: complex = 0  # frame pixels per read-out
    oscillations: tuple[Oscillation, ...] = ()
    spin: Oscillation = Oscillation()  # zoom (real) and rotation (imaginary)
    ripple: Oscillation = Oscillation()  # a standing wave, which no rigid motion explains
    wave_vector: complex = 0  # of `ripple`, in radians per pixel

    def transform_points(self, points: Tensor, times: np.ndarray, period: complex = 0) -> Tensor:
        """Map frame coordinates to image coordinates.

        Args:
            points: complex (y, x) or (time, y, x), in pixels.
            times: (time,), in read-outs.
            period: The image's period along x and y, or 0 if it does not repeat. Reducing the shift modulo the period
                keeps float32 accurate in a long recording.

        Returns:
            complex (time, y, x), in image pixels.
        """
        scale = self._compute_scale(times)
        displacement = self.velocity * times + sum(
            oscillation.compute_displacement(times) for oscillation in self.oscillations
        )
        shift = np.asarray(self.origin - self.pose * displacement, complex)
        if period:
            shift = np.fmod(shift.real, period.real) + 1j * np.fmod(shift.imag, period.imag)
        # A matrix product of each time's coefficients with these planes is far faster than complex multiplications.
        coefficients, planes = [shift, scale, 1j * scale], [torch.ones_like(points.real), points.real, points.imag]
        if self.ripple.speed:
            ripple = self.ripple.compute_displacement(times)
            coefficients.append(scale * ripple / (1 + 3 * abs(ripple * self.wave_vector)))  # bounded, to be invertible
            wave = points.real * self.wave_vector.real + points.imag * self.wave_vector.imag + self.ripple.phase
            planes.append(wave.sin())
        matrix = torch.view_as_real(torch.from_numpy(np.stack(coefficients, 1))).to(points.real)
        coordinates = torch.stack(planes, -1).flatten(-3, -2) @ matrix
        return torch.view_as_complex(coordinates).view(len(times), *points.shape[-2:])

    def compute_flow(self, points: Tensor, times: np.ndarray) -> Tensor:
        """Return the displacement from each of `points` to its position `CLIP_STRIDE` read-outs earlier.

        Args:
            points: complex (y, x), in pixels.
            times: int (time,): read-outs.

        Returns:
            float32 (time, component, y, x), in pixels.
        """
        points = points.to(torch.complex128)
        target, source = self.transform_points(points, times), points
        scale = _to_broadcast_tensor(self._compute_scale(times - CLIP_STRIDE), points)
        for _ in range(6 if self.ripple.speed else 1):
            source = source + (target - self.transform_points(source, times - CLIP_STRIDE)) / scale
        return torch.view_as_real(source - points).float().permute(0, 3, 1, 2)

    def _compute_scale(self, times: np.ndarray) -> np.ndarray:
        spin = self.spin.compute_displacement(times)
        return self.pose * np.exp(MAX_LOG_ZOOM * np.tanh(spin.real / MAX_LOG_ZOOM) + 1j * spin.imag)


def _to_broadcast_tensor(values: np.ndarray, reference: Tensor) -> Tensor:
    return torch.from_numpy(values).to(reference.device, reference.dtype)[:, None, None]
