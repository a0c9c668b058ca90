"""Textured rectangles over a textured background, with exact flow. Points and vectors are x + iy, in pixels."""

from typing import NamedTuple

import numpy as np

WIDTH, HEIGHT = 128, 80
POINTS = np.arange(WIDTH) + 0.5 + 1j * (np.arange(HEIGHT)[:, None] + 0.5)


class Rectangle(NamedTuple):
    corner: complex  # the top left one, at read-out 0
    size: complex
    velocity: complex  # per read-out

    def compute_box(self, readout):
        corner = self.corner + self.velocity * readout
        return np.array([corner, corner + self.size]).view(float)

    def compute_mask(self, readout):
        left, top, right, bottom = self.compute_box(readout)
        return (left < POINTS.real) & (right > POINTS.real) & (top < POINTS.imag) & (bottom > POINTS.imag)


def render_texture(points, seed):
    rng = np.random.default_rng(seed)
    wave_vectors = rng.uniform(0.15, 0.6, 8) * np.exp(1j * np.pi * (np.arange(8) + rng.random()) / 8)
    phases = (points[..., None] * wave_vectors).real + rng.uniform(0, 2 * np.pi, 8)
    return 0.3 + 0.03 * np.sin(phases, dtype=np.float32).sum(-1)


def render_image(readout, rectangles, camera_velocity=0, is_blank=False):
    image = np.full(POINTS.shape, 0.15) if is_blank else render_texture(POINTS - camera_velocity * readout, 0)
    for seed, rectangle in enumerate(rectangles, 1):
        mask = rectangle.compute_mask(readout)
        image[mask] = render_texture(POINTS[mask] - rectangle.velocity * readout, seed)
    return image


def render_flow(readout, rectangles, camera_velocity=0):
    velocities = np.full(POINTS.shape, camera_velocity, complex)
    for rectangle in rectangles:
        velocities[rectangle.compute_mask(readout)] = rectangle.velocity
    return -20 * velocities[..., None].view(float)
