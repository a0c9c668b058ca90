"""A procedural scene: a hot-air balloon that swings in front of scrolling mountains."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from spikeline.learning.simulator.scenes.layered import Layer, LayeredScene
from spikeline.learning.simulator.scenes.motion import Motion, Oscillation
from spikeline.learning.simulator.scenes.textures import generate_fractal_noise

MAX_TEXTURE_HEIGHT = 1024  # pixels; a taller frame upsamples textures of this height
# Per ridge: the crest's position and amplitude as fractions of the height, and the gray level.
RIDGES = ((0.50, 0.075, 0.60), (0.63, 0.055, 0.45), (0.77, 0.04, 0.31), (0.90, 0.025, 0.19))
# In a color scene, the factors of R, G and B that multiply the gray levels.
SKY_TINT, CLOUD_TINT = (0.5, 0.75, 1.0), (1.0, 0.97, 0.92)
RIDGE_TINTS = ((0.75, 0.85, 1.1), (0.75, 1.05, 0.9), (0.8, 1.25, 0.55), (1.4, 1.1, 0.5))
BRIGHT_BAND_TINT, DARK_BAND_TINT, BASKET_TINT = (1.0, 0.85, 0.2), (7.0, 1.0, 1.4), (1.7, 1.1, 0.6)


def build_balloon_scene(
    shape: tuple[int, int], *, speed: float, seed: int, device: str = "cpu", component: int | None = None
) -> LayeredScene:
    """Build the scene, which needs no files.

    Args:
        shape: The frame's height and width.
        speed: The balloon's peak speed, in pixels per read-out. The landscape scrolls at -0.4 times this speed.
        seed: Seeds the textures.
        device: "cpu" or "cuda".
        component: The index of R, G or B of the scene in color, or None for the gray scene.
    """
    rng = np.random.default_rng(seed)
    height, width = shape
    texture_height = min(max(height, 32), MAX_TEXTURE_HEIGHT)
    landscape = Layer(
        _render_landscape(rng, texture_height, component).to(device),
        Motion(pose=texture_height / height, velocity=-0.4 * speed),
    )
    image, opacity = _render_balloon(rng, texture_height, component)
    frequency = max(speed, 1e-9) / (0.25 * width)
    motion = Motion(
        pose=texture_height / (0.76 * min(shape)),
        oscillations=(Oscillation(speed, frequency, -0.8), Oscillation(0.14j * height * frequency, 2 * frequency, 2.5)),
        spin=Oscillation(0.25j * frequency, 2 * frequency, 1),
    )
    return LayeredScene([landscape, Layer(image.to(device), motion, opacity.to(device), is_salient_object=True)], shape)


def _get_tint(tint: tuple[float, float, float], component: int | None) -> float:
    return 1 if component is None else tint[component]


def _render_landscape(rng: np.random.Generator, texture_height: int, component: int | None) -> Tensor:
    shape = (texture_height, 4 * texture_height)
    y = torch.linspace(0, 1, texture_height)[:, None]
    clouds = (1.6 * generate_fractal_noise(rng, shape, (7, 11), 6) - 0.6).sigmoid()
    sky = (0.56 + 0.4 * y) * _get_tint(SKY_TINT, component)
    image = sky.expand(shape).lerp(torch.tensor(0.95 * _get_tint(CLOUD_TINT, component)), 0.8 * clouds)
    for index, (level, amplitude, gray) in enumerate(RIDGES):
        crest = generate_fractal_noise(rng, (1, shape[1]), (1, 12 + 2 * index), 6, 0.5)
        depth = y - level - amplitude * crest
        rock = generate_fractal_noise(rng, shape, (12, 64), 5, 0.72)
        slope = gray + (0.022 + 0.006 * index) * rock + 0.55 * depth.clamp(0, 0.2)  # brighter with depth, like haze
        image = image.lerp(
            slope * _get_tint(RIDGE_TINTS[index], component), _compute_edge_opacity(depth * texture_height)
        )
    return image.clamp(0.03, 1)


def _render_balloon(rng: np.random.Generator, side: int, component: int | None) -> tuple[Tensor, Tensor]:
    """Return the gray level and opacity, each (side, side), on coordinates from -1 to 1."""
    y, x = torch.meshgrid(*[torch.linspace(-1, 1, side)] * 2, indexing="ij")
    pixels_per_unit = side / 2
    radius, center, mouth = 0.66, -0.3, 0.6
    taper = ((y - center) / (mouth - center)).clamp(0, 1)
    dome = (radius**2 - (y - center) ** 2).clamp(min=1e-6).sqrt()
    half_width = torch.where(y < center, dome, 0.12 + (radius - 0.12) * (taper**1.15 * math.pi / 2).cos())
    inside = torch.where(
        y < center, radius - torch.hypot(x, y - center), torch.minimum(half_width - x.abs(), mouth - y)
    )
    longitude = (x / half_width).clamp(-1, 1).asin()
    gores = longitude * 9 / math.pi
    zigzag = (gores % 1 - 0.5).abs()
    bands = _compute_edge_opacity((13 * (y + 0.16 * zigzag - 0.07 * longitude.cos())).sin() * pixels_per_unit / 13)
    dark, bright = 0.1 * _get_tint(DARK_BAND_TINT, component), 0.95 * _get_tint(BRIGHT_BAND_TINT, component)
    cloth = (dark + (bright - dark) * bands) * (1 - 0.35 * _compute_edge_opacity((zigzag - 0.46) * pixels_per_unit / 4))
    shade = 0.55 + 0.45 * (longitude + 0.45).cos().clamp(min=0)
    envelope = cloth * shade * (1 + 0.025 * generate_fractal_noise(rng, (side, side), (24, 24), 3))
    basket = _compute_edge_opacity(
        torch.minimum(0.11 - 0.1 * (y - 0.76) - x.abs(), 0.09 - (y - 0.85).abs()) * pixels_per_unit
    )
    wicker = (0.17 + 0.09 * (70 * x).sin() * (70 * y).sin()) * _get_tint(BASKET_TINT, component)
    ropes = (
        _compute_edge_opacity((0.009 - ((x.abs() - 0.07).abs() - 0.035).abs()) * pixels_per_unit)
        * (y > mouth - 0.02)
        * (y < 0.8)
    )
    image = torch.where(y < mouth, envelope, wicker * basket + 0.06 * (1 - basket))
    return image.clamp(0, 1), torch.stack([_compute_edge_opacity(inside * pixels_per_unit), basket, ropes]).amax(0)


def _compute_edge_opacity(depth: Tensor) -> Tensor:
    """Return antialiased opacity from `depth`, the distance inside a shape's edge in pixels."""
    return (depth / 1.5 + 0.5).clamp(0, 1)
