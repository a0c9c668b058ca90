"""The sensor profile: a safetensors file with the calibration of each pixel."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from spikeline.core.units import format_bytes
from spikeline.errors import InputError
from spikeline.storage.filesystem.location import Location

MAX_FILE_BYTES = 2**28
DTYPES = {"gain": np.float32, "dark": np.float32, "bad": np.bool_}


@dataclass(frozen=True)
class SensorProfile:
    """A pixel fires at `gain * light + dark` spikes per read-out, unless it is `bad`.

    Attributes:
        gain: The relative sensitivity: float32, (height, width), upright.
        dark: The firing rate in darkness, in spikes per read-out: float32, (height, width).
        bad: The mask of defective pixels: bool, (height, width).
    """

    gain: np.ndarray
    dark: np.ndarray
    bad: np.ndarray

    @property
    def size(self) -> tuple[int, int]:
        """The width and height in pixels."""
        return self.gain.shape[1], self.gain.shape[0]

    def encode(self) -> bytes:
        """Return the content of the safetensors file."""
        return safetensors.numpy.save({key: np.ascontiguousarray(getattr(self, key), DTYPES[key]) for key in DTYPES})

    @staticmethod
    def load(file: Location) -> SensorProfile:
        """Read the profile in `file`, or raise `InputError` if it is invalid."""

        def make_error(problem: str) -> InputError:
            return InputError(f"{file} is not a sensor profile from `spikeline calibrate`: {problem}")

        if (entry := file.stat()) and entry.size > MAX_FILE_BYTES:
            raise make_error(f"it is larger than the limit of {format_bytes(MAX_FILE_BYTES)}")
        try:
            arrays = safetensors.numpy.load(file.read())
        except (SafetensorError, KeyError, TypeError):
            raise make_error("it is not a safetensors file of NumPy arrays") from None
        if {name: array.dtype.type for name, array in arrays.items()} != DTYPES:
            raise make_error("it must hold `gain` and `dark` as float32, and `bad` as bool")
        profile = SensorProfile(**arrays)
        if profile.gain.ndim != 2 or len({array.shape for array in arrays.values()}) > 1:
            raise make_error("its arrays must be 2-D and have the same shape")
        if not (np.isfinite([profile.gain, profile.dark]).all() and (profile.gain > 0).all()):
            raise make_error("its gains must be positive, and all its values finite")
        return profile
