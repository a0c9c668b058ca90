"""Seeded random sampling for scenes and batches."""

from __future__ import annotations

import cmath
import math

import numpy as np

from spikeline.learning.simulator.scenes.motion import Oscillation


class RandomSampler:
    """A NumPy generator that is seeded with a sequence of integers, and the distributions that scenes use."""

    def __init__(self, *seed: int) -> None:
        self.rng = np.random.default_rng(seed)

    def sample_uniform(self, low: float, high: float) -> float:
        return float(self.rng.uniform(low, high))

    def sample_log_uniform(self, low: float, high: float) -> float:
        """Return a value between `low` and `high` whose logarithm is uniformly distributed."""
        return low * (high / low) ** self.sample_uniform(0, 1)

    def sample_bernoulli(self, probability: float) -> bool:
        return self.sample_uniform(0, 1) < probability

    def sample_index(self, stop: int) -> int:
        return int(self.rng.integers(stop))

    def sample_vector(self, length: float) -> complex:
        """Return a vector x + iy of the given `length`, in a uniformly distributed direction."""
        return cmath.rect(length, self.sample_uniform(0, math.tau))

    def sample_oscillation(self, speed: float) -> Oscillation:
        """Return an oscillation with the peak `speed`, and a random direction, frequency and phase."""
        return Oscillation(
            self.sample_vector(speed), self.sample_log_uniform(0.004, 0.02), self.sample_uniform(0, math.tau)
        )
