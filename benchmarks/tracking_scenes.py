"""Simulated scenes of objects whose paths cross, with their true boxes and velocities.

Points and vectors are complex numbers, x + iy, in pixels. The photographs come with scikit-image.
"""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import skimage.color
import skimage.data
import torch

from spikeline.learning.simulator.camera import Camera
from spikeline.learning.simulator.scenes.layered import Layer, LayeredScene
from spikeline.learning.simulator.scenes.motion import Motion, Oscillation
from spikeline.learning.simulator.sensor import DEFAULT_GAIN, Noise, Sensor

WIDTH, HEIGHT, READOUT_COUNT = 320, 200, 721
PHOTOGRAPHS = ("astronaut", "brick", "camera", "chelsea", "coffee", "coins", "grass", "gravel", "rocket")
OBJECT_SIDES = 28, 64  # pixels
OBJECT_SPEEDS = 0.12, 0.45  # pixels per read-out, relative to the background
CAMERA_SPEEDS = 0.05, 0.15  # pixels per read-out
CROSSING_RADIUS, CROSSING_DELAY = 35, 70  # each object passes this near the center, in pixels and in read-outs
# Paths cross only if they start apart, and if the velocities differ by at least the lowest of `OBJECT_SPEEDS`.
APART_READOUTS = range(0, 61, 20)
MAX_ATTEMPTS = 200
POLE_WIDTH = 24  # pixels
NOISE = Noise(photons=2500, fixed_pattern=0.01)


@dataclass(frozen=True)
class Condition:
    """What a scene contains besides its objects."""

    has_camera_motion: bool = False  # a pan, with shake, roll and zoom
    has_pole: bool = False  # a part of the background that is in front of the objects
    is_blank: bool = False  # the background has no texture
    gain: float = DEFAULT_GAIN  # spikes per read-out of white
    speed_factor: float = 1  # of the objects


@cache
def load_photograph(name):
    image = getattr(skimage.data, name)()
    return torch.from_numpy(skimage.color.rgb2gray(image) if image.ndim == 3 else image / 255).float()


def draw_vector(rng, min_length, max_length):
    return rng.uniform(min_length, max_length) * np.exp(2j * np.pi * rng.random())


def draw_background_motion(rng, condition):
    if not condition.has_camera_motion:
        return Motion()
    velocity = draw_vector(rng, *CAMERA_SPEEDS)
    shake = Oscillation(draw_vector(rng, 0.01, 0.03), rng.uniform(0.01, 0.02), rng.uniform(0, 2 * np.pi))
    spin = Oscillation(draw_vector(rng, 5e-5, 2e-4), 0.004, rng.uniform(0, 2 * np.pi))
    return Motion(origin=velocity * READOUT_COUNT / 2, velocity=velocity, oscillations=(shake,), spin=spin)


def draw_object(rng, camera_motion, speed_factor):
    """Return a layer with a shape between an ellipse and a rectangle, which follows a curved path."""
    height, width = rng.integers(*OBJECT_SIDES, 2, endpoint=True)
    photograph = load_photograph(rng.choice(PHOTOGRAPHS))
    top, left = (rng.integers(side - OBJECT_SIDES[1]) for side in photograph.shape)
    y, x = (torch.linspace(-1, 1, 4 * side).abs() for side in (height, width))
    exponent = rng.uniform(2, 6)
    opacity = (y[:, None] ** exponent + x**exponent <= 1).float()
    relative_velocity = speed_factor * draw_vector(rng, *OBJECT_SPEEDS)
    curve = Oscillation(0.2 * abs(relative_velocity) * draw_vector(rng, 0, 1), 0.008, rng.uniform(0, 2 * np.pi))
    motion = Motion(
        velocity=camera_motion.velocity + relative_velocity, oscillations=(*camera_motion.oscillations, curve)
    )
    crossing_readout = READOUT_COUNT / 2 + rng.uniform(-CROSSING_DELAY, CROSSING_DELAY)
    origin = compute_center(motion, crossing_readout) - draw_vector(rng, 0, CROSSING_RADIUS)
    image = photograph[top : top + height, left : left + width].contiguous()
    return Layer(image, replace(motion, origin=origin), opacity, is_salient_object=True)


def compute_center(motion, readout):
    """Return the position of an object relative to the frame's center."""
    displacement = sum(oscillation.compute_displacement(readout) for oscillation in motion.oscillations)
    return motion.velocity * readout + displacement - motion.origin


def is_crossing(layer, other):
    first, second = compute_true_tracks([layer, other], APART_READOUTS).transpose(1, 0, 2)
    is_apart = ((first[:, :2] > second[:, 2:4]) | (second[:, :2] > first[:, 2:4])).any(1).all()
    return is_apart and abs(layer.motion.velocity - other.motion.velocity) >= OBJECT_SPEEDS[0]


def simulate_scene(seed, object_count, condition):
    """Return the spikes, as bool (read-out, y, x), and the objects' layers."""
    rng = np.random.default_rng(seed)
    motion = draw_background_motion(rng, condition)
    photograph = load_photograph(rng.choice(PHOTOGRAPHS))
    objects, attempt_count = [], 0
    while len(objects) < object_count:
        if (attempt_count := attempt_count + 1) % MAX_ATTEMPTS == 0:  # the first objects may leave no room
            objects = []
        layer = draw_object(rng, motion, condition.speed_factor)
        crosses_pole = abs((layer.motion.velocity - motion.velocity).real) >= OBJECT_SPEEDS[0]
        if (crosses_pole or not condition.has_pole) and all(is_crossing(layer, other) for other in objects):
            objects.append(layer)
    layers = [Layer(torch.full((8, 8), 0.15) if condition.is_blank else photograph, motion), *objects]
    if condition.has_pole:
        pole = load_photograph("brick")[:, :POLE_WIDTH].contiguous()
        layers.append(Layer(pole, motion, torch.ones_like(pole), is_salient_object=True))
    sensor = Sensor((HEIGHT, WIDTH), gain=condition.gain, noise=NOISE, seed=seed)
    speed = max(abs(layer.motion.velocity) for layer in layers)
    camera = Camera(LayeredScene(layers, (HEIGHT, WIDTH)), sensor, speed=speed)
    return camera.record_spikes(READOUT_COUNT).numpy(), objects


def compute_true_tracks(objects, readouts):
    """Return (read-out, object, 6): left, top, right and bottom of the whole object, and its x and y velocity."""
    tracks = np.empty((len(readouts), len(objects), 6))
    times = np.asarray(readouts, float)
    for index, layer in enumerate(objects):
        center = compute_center(layer.motion, times) + complex(WIDTH, HEIGHT) / 2
        velocity = compute_center(layer.motion, times + 0.5) - compute_center(layer.motion, times - 0.5)
        half_size = complex(*layer.image.shape[::-1]) / 2
        tracks[:, index] = np.stack([center - half_size, center + half_size, velocity], 1).view(float)
    return tracks
