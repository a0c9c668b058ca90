"""Builds a scene and a sensor from the options of `simulate`."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from spikeline.core.bayer import COMPONENTS, BayerPattern, check_mosaic_size
from spikeline.core.hashing import hash_json
from spikeline.errors import InputError, ParameterError
from spikeline.learning.datasets.images import IMAGE_SUFFIXES, ImageSequence
from spikeline.learning.simulator.camera import Camera
from spikeline.learning.simulator.memory_check import check_memory
from spikeline.learning.simulator.sampler import RandomSampler
from spikeline.learning.simulator.scenes.balloon import build_balloon_scene
from spikeline.learning.simulator.scenes.base import Scene
from spikeline.learning.simulator.scenes.color import ColorLayeredScene, ColorVideoScene, build_color_photograph_scene
from spikeline.learning.simulator.scenes.photograph import SceneAppearance, build_photograph_scene
from spikeline.learning.simulator.scenes.video import CACHED_READOUTS, VideoScene, count_video_frames, iter_video_frames
from spikeline.learning.simulator.sensor import DEFAULT_GAIN, Noise, Sensor
from spikeline.parameters import format_parameter
from spikeline.storage.filesystem.location import Location

PROCEDURAL_SOURCE = "scene"
DEFAULT_READOUT_COUNT = 1000  # for a scene without an end

# Peak resident memory, measured on a CPU with 1536x1536 frames and rounded up.
BALLOON_BYTES_PER_PIXEL = 180
PHOTOGRAPH_BYTES_PER_PIXEL = 330
VIDEO_BYTES_PER_PIXEL = 210
CACHED_FRAME_BYTES_PER_PIXEL = 12  # a video frame and its flow, in float32


class Simulation(BaseModel):
    """The options of a simulation. The field names are stored in its commit records.

    Attributes:
        source: "scene" for the procedural scene, or the path of a video, image, directory or `.npz` archive.
        size: The frame's width and height.
        length: The number of read-outs; by default a whole video, or `DEFAULT_READOUT_COUNT`.
        seed: Determines the scene, its motion and the noise.
        speed: The speed of synthetic motion, in pixels per read-out.
        frame_readouts: Read-outs per frame of a video.
        photos: Whether a directory holds photographs to move, instead of consecutive frames.
        light: The firing rate of white, in spikes per read-out.
        noise: The sensor's noise sources.
        bayer: The pattern of a color sensor, or None for a gray one.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    source: str = PROCEDURAL_SOURCE
    size: tuple[int, int] = (400, 250)
    length: int | None = Field(default=None, ge=0)
    seed: int = Field(default=0, ge=0, lt=2**63)
    speed: float = Field(default=0.25, ge=0, le=100)
    frame_readouts: int = Field(default=20, ge=1)
    photos: bool = False
    light: float = Field(default=DEFAULT_GAIN, gt=0, le=1)
    noise: Noise = Noise()
    bayer: BayerPattern | None = None


@dataclass(frozen=True)
class SimulationSetup:
    """A simulation that is ready to run.

    Attributes:
        camera: The scene and the sensor, at read-out 0.
        readout_count: The number of read-outs to record.
        name: The default name of the recording.
        settings: Everything that determines the spikes, as JSON values.
    """

    camera: Camera
    readout_count: int
    name: str
    settings: dict[str, Any]


def build_simulation(simulation: Simulation, device: str = "cpu", *, memory_limit: float = math.inf) -> SimulationSetup:
    """Build the scene and the sensor of a simulation.

    Args:
        simulation: The options.
        device: "cpu" or "cuda". The same seed gives different noise on each.
        memory_limit: The memory limit of the process's cgroup, in bytes.

    Raises:
        InputError: The source is missing or unreadable.
        ParameterError: A video is too short for `simulation.length`.
        ResourceError: The frames are too large for the available memory.
    """
    shape, pattern = simulation.size[::-1], simulation.bayer
    if pattern:
        check_mosaic_size(*shape)
    # The settings of a gray simulation have no key `bayer`, because stores hold their hash.
    settings = simulation.model_dump(mode="json", exclude=None if pattern else {"bayer"}) | {"device": device}
    component_count = len(COMPONENTS) if pattern else 1

    def check_fits(bytes_per_pixel: int) -> None:
        check_memory(simulation.size, bytes_per_pixel * component_count, device, memory_limit)

    readout_count = DEFAULT_READOUT_COUNT if simulation.length is None else simulation.length
    scene: Scene
    if simulation.source == PROCEDURAL_SOURCE:
        check_fits(BALLOON_BYTES_PER_PIXEL)
        name = PROCEDURAL_SOURCE
        build_scene = partial(build_balloon_scene, shape, speed=simulation.speed, seed=simulation.seed, device=device)
        if pattern:
            scene = ColorLayeredScene([build_scene(component=index) for index in range(component_count)], pattern)
        else:
            scene = build_scene()
    else:
        source = Location.from_path(simulation.source)
        if not (entry := source.stat()):
            raise InputError(f"{source} does not exist; give a video, images or the word {PROCEDURAL_SOURCE!r}")
        files = source.list_directory() if entry.is_directory else [entry]
        settings |= {
            "source": source.name,
            "files": hash_json([(file.name, file.size, file.version) for file in files]),
        }
        name = source.name if entry.is_directory else os.path.splitext(source.name)[0]
        if simulation.photos or (not entry.is_directory and source.name.lower().endswith((*IMAGE_SUFFIXES, ".npz"))):
            check_fits(PHOTOGRAPH_BYTES_PER_PIXEL)
            photographs, appearance = ImageSequence.open(source), SceneAppearance(simulation.speed, augment=False)
            sampler = RandomSampler(simulation.seed)
            if pattern:
                scene = build_color_photograph_scene(photographs, shape, appearance, sampler, pattern, device)
            else:
                scene = build_photograph_scene(photographs, shape, appearance, sampler, device)
        else:
            cache_bytes_per_pixel = CACHED_FRAME_BYTES_PER_PIXEL * (CACHED_READOUTS // simulation.frame_readouts)
            check_fits(VIDEO_BYTES_PER_PIXEL + cache_bytes_per_pixel)
            frames, readout_count = _open_frames(source, simulation, is_directory=entry.is_directory)
            arguments = frames, shape, simulation.frame_readouts, device
            scene = ColorVideoScene(*arguments, pattern) if pattern else VideoScene(*arguments)
    sensor = Sensor(shape, gain=simulation.light, noise=simulation.noise, seed=simulation.seed, device=device)
    camera = Camera(scene, sensor, speed=0 if isinstance(scene, VideoScene | ColorVideoScene) else simulation.speed)
    return SimulationSetup(camera, readout_count, name, settings)


def _open_frames(source: Location, simulation: Simulation, *, is_directory: bool) -> tuple[Iterator[np.ndarray], int]:
    """Return the frames of a video or directory, and the number of read-outs to simulate from them."""
    requested, period = simulation.length, simulation.frame_readouts
    if is_directory:
        images = ImageSequence.open(source)
        frames, frame_count = iter(images), len(images)
        if simulation.bayer:
            frames = map(np.stack, zip(*map(images.select_component, range(len(COMPONENTS))), strict=True))
    else:
        frames = iter_video_frames(source, color=bool(simulation.bayer))
        frame_count = count_video_frames(source, requested and requested // period + 2)
    available = max(0, (frame_count - 1) * period + 1)
    if requested is not None and requested > available:
        raise ParameterError(
            f"{source} has {frame_count} frames, which give {available} read-outs and not {requested}; "
            f"lower {format_parameter('length')} or raise {format_parameter('frame_readouts')}"
        )
    return frames, available if requested is None else requested
