"""`spikeline.simulate`."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass

from spikeline.api.validation import check_choice
from spikeline.config.validation import validate_model
from spikeline.core.bayer import get_pattern, parse_bayer
from spikeline.core.series import SPIKES
from spikeline.core.units import format_count, parse_rate, parse_readouts, parse_size
from spikeline.learning.simulator.builder import Simulation, build_simulation
from spikeline.learning.simulator.writer import SimulationDestination, write_simulation
from spikeline.pipeline.executors import cgroups
from spikeline.stages.runtime.device import resolve_device


@dataclass(frozen=True, repr=False)
class SimulationResult:
    """The result of `simulate`. It prints as the command's output.

    Attributes:
        spikes: The path or URL of the spikes, which `run` accepts as input.
        store: The path or URL of the store with the ground truth.
        recording: The name of the recording in the store.
        outputs: The names of the outputs that were written to the store.
        readout_count: The length of the recording.
    """

    spikes: str
    store: str
    recording: str
    outputs: list[str]
    readout_count: int

    def __repr__(self) -> str:
        spike_file = ":" if SPIKES.name in self.outputs else f" to {self.spikes}, and"
        outputs = f"{', '.join(self.outputs)} to {self.store}/{self.recording}"
        return f"wrote {format_count(self.readout_count, 'read-out')}{spike_file} {outputs}"


def simulate(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    size: str | tuple[int, int] = "400x250",
    length: str | int | None = None,
    seed: int = 0,
    speed: float = 0.25,
    frame_readouts: int = 20,
    photos: bool = False,
    light: float = 0.6,
    photons: float = 2500,
    fixed_pattern: float = 0,
    dark_current: float = 0,
    hot_pixels: float = 0,
    dead_pixels: float = 0,
    seams: float = 0,
    bayer: str | None = None,
    rate: str | float | None = None,
    name: str | None = None,
    device: str = "cpu",
    overwrite: bool = False,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> SimulationResult:
    """Simulate a spike camera, and write the true images, flow and saliency beside its spikes.

    Args:
        source: A video, a directory of frames, a photograph, or "scene" for the built-in scene.
        out: "NAME.dat", whose ground truth goes to "NAME.truth.zarr", or a store for both.
        size: The frame size, as "WIDTHxHEIGHT" or (width, height).
        length: The number of read-outs, or a time such as "50ms". By default a whole video, or else 1000.
        seed: Determines the scene, its motion and the noise.
        speed: The speed of synthetic motion, in pixels a read-out.
        frame_readouts: The number of read-outs from one frame of a video to the next.
        photos: Whether the directory `source` holds photographs to move, and not frames.
        light: The spikes per read-out of white, up to 1.
        photons: The number of photons in one spike; 0 disables shot noise.
        fixed_pattern: The relative spread of the pixels' gains, such as 0.03.
        dark_current: Spikes per read-out in the dark.
        hot_pixels: The fraction of pixels that are hot.
        dead_pixels: The fraction of pixels that never fire.
        seams: The relative spread of the gains of the read-out channels, which are bands of 50 columns.
        bayer: The pattern of a color sensor: "BGGR", "RGGB", "GBRG" or "GRBG". The true images are then RGB.
        rate: Read-outs a second, such as 20000 or "20kHz".
        name: The name of the recording in a store. By default, that of `source`.
        device: "cpu" or "cuda". The same seed gives different noise on a GPU.
        overwrite: Whether to replace an earlier simulation. A real recording is never replaced.
        progress: Called with the number of read-outs that are done, and their total.
    """
    check_choice("device", device, ("cpu", "cuda"))
    rate_hz = None if rate is None else parse_rate(rate)
    noise = {
        "photons": photons,
        "fixed_pattern": fixed_pattern,
        "dark_current": dark_current,
        "hot_pixels": hot_pixels,
        "dead_pixels": dead_pixels,
        "seams": seams,
    }
    fields = {
        "source": os.fspath(source),
        "size": parse_size(size),
        "length": None if length is None else parse_readouts(length, rate_hz),
        "seed": seed,
        "speed": speed,
        "frame_readouts": frame_readouts,
        "photos": photos,
        "light": light,
        "noise": noise,
        "bayer": get_pattern(parse_bayer(bayer)),
    }
    simulation = validate_model(Simulation, fields, "in the options")
    setup = build_simulation(simulation, resolve_device(device), memory_limit=cgroups.get_memory_limit())
    destination = SimulationDestination.from_path(os.fspath(out), name or setup.name)
    outputs = write_simulation(setup, destination, rate=rate_hz, overwrite=overwrite, progress=progress)
    store, recording = destination.store.root, destination.recording_name
    spikes = destination.dat_path or store / recording / SPIKES.name
    return SimulationResult(str(spikes), str(store), recording, outputs, setup.readout_count)
