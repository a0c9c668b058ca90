"""Scenes of flat, moving image layers, whose flow and masks are known exactly."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from spikeline.learning.simulator.scenes.base import GroundTruth, Times
from spikeline.learning.simulator.scenes.motion import Motion
from spikeline.learning.simulator.scenes.sampling import sample_image, sample_image_with_torch

PROBE_STRIDE = 4  # pixels between the points that are tested for an object's bounding box


@dataclass(frozen=True)
class Grain:
    """Noise that is independent in each frame of a video, and is cross-faded between frames."""

    field: Tensor  # float32 (y, x) noise of unit variance, with the shape of the layer's image
    strength: Tensor  # float32 (y, x): the standard deviation, in gray levels of 0 to 1
    period: int  # read-outs per frame
    phase: int = 0  # read-outs since the last frame, at read-out 0

    def render_frame(self, frame_index: int) -> Tensor:
        """Return the noise of frame `frame_index`: float32 (y, x), in gray levels."""
        return self.field.roll((97 * frame_index, 211 * frame_index), (0, 1)) * self.strength


@dataclass(frozen=True)
class Layer:
    """A moving image.

    Attributes:
        image: float32 (y, x), 0 to 1. It is extended by reflection.
        motion: Maps frame coordinates to image coordinates.
        opacity: float32 (y, x) at any resolution, 0 to 1; None for the background.
        is_salient_object: Whether the layer is a single salient object. Otherwise `opacity` is extended by reflection
            too.
        grain: Noise that is added to `image`.
    """

    image: Tensor
    motion: Motion
    opacity: Tensor | None = None
    is_salient_object: bool = False
    grain: Grain | None = None

    def render_pixels(self, points: Tensor, times: np.ndarray) -> tuple[Tensor, Tensor | None]:
        """Return the gray level and opacity, each float32 (time, y, x).

        Args:
            points: complex64 (y, x): frame coordinates, in pixels from the center.
            times: (time,), in read-outs.
        """
        height, width = self.image.shape
        coordinates = self.motion.transform_points(
            points, times, 0 if self.is_salient_object else 2 * complex(width, height)
        )
        if self.grain:
            gray = self._sample_with_grain(self.grain, coordinates, times)
        else:
            gray = sample_image(self.image, coordinates, "bicubic")
        if self.opacity is None:
            return gray, None
        scale = gray.new_tensor([self.opacity.shape[1] / width, self.opacity.shape[0] / height])
        coordinates = torch.view_as_complex(torch.view_as_real(coordinates) * scale)
        if self.is_salient_object:
            return gray, sample_image_with_torch(self.opacity, coordinates, "bilinear", "zeros")
        return gray, sample_image(self.opacity, coordinates, "bilinear")

    def get_bounding_slices(self, points: Tensor, times: np.ndarray, spacing: int) -> tuple[slice, slice]:
        """Return the rows and columns of `points`, `spacing` pixels apart, that the layer may cover at `times`."""
        if not self.is_salient_object:
            return slice(None), slice(None)
        coordinates = self.motion.transform_points(points[::PROBE_STRIDE, ::PROBE_STRIDE], times)
        height, width = self.image.shape
        margin = 3 * PROBE_STRIDE * spacing * abs(self.motion.pose)  # a cell's diagonal at maximum zoom and ripple
        is_inside = (
            (coordinates.real.abs() < width / 2 + margin) & (coordinates.imag.abs() < height / 2 + margin)
        ).any(0)
        rows, columns = (is_inside.any(axis).nonzero()[:, 0].tolist() for axis in (1, 0))
        if not rows:
            return slice(0), slice(0)
        return slice(rows[0] * PROBE_STRIDE, (rows[-1] + 1) * PROBE_STRIDE), slice(
            columns[0] * PROBE_STRIDE, (columns[-1] + 1) * PROBE_STRIDE
        )

    def _sample_with_grain(self, grain: Grain, coordinates: Tensor, times: np.ndarray) -> Tensor:
        frame_indices, offsets = np.divmod(times + grain.phase, grain.period)
        weights = torch.from_numpy(offsets / grain.period).to(self.image)[:, None, None]
        parts = []
        for frame_index, start, count in zip(
            *np.unique(frame_indices, return_index=True, return_counts=True), strict=True
        ):
            current, following = (
                sample_image(self.image + grain.render_frame(int(index)), coordinates[start : start + count], "bicubic")
                for index in (frame_index, frame_index + 1)
            )
            parts.append(current.lerp(following, weights[start : start + count]))
        return torch.cat(parts)


class LayeredScene:
    """A `Scene` that alpha-composites layers."""

    def __init__(self, layers: Sequence[Layer], shape: tuple[int, int], *, flicker: float = 0) -> None:
        """Create the scene.

        Args:
            layers: The layers, from the background to the foreground.
            shape: The frame's height and width.
            flicker: The fraction of the light that is modulated over time.
        """
        self.layers, self._flicker = layers, flicker
        y, x = (torch.arange(side, device=layers[0].image.device) - (side - 1) / 2 for side in shape)
        self._points = torch.complex(*torch.meshgrid(x, y, indexing="xy"))
        self.shape, self._spacing = shape, 1

    def select_pixels(self, index: tuple[slice, slice]) -> LayeredScene:
        """Return the scene at the rows and columns `index` alone. The two slices have the same step."""
        scene = copy(self)
        scene._points, scene._spacing = self._points[index].contiguous(), self._spacing * (index[0].step or 1)
        scene.shape = scene._points.shape[0], scene._points.shape[1]
        return scene

    def render_light(self, times: Times) -> Tensor:
        return self._composite_layers(np.asarray(times))[0]

    def render_ground_truth(self, readouts: range) -> GroundTruth:
        times = np.asarray(readouts)
        image, layer_opacities = self._composite_layers(times)
        flow, saliency = self.layers[0].motion.compute_flow(self._points, times), torch.zeros_like(image)
        for layer, frame_opacity in layer_opacities:
            flow = torch.where(frame_opacity[:, None] > 0.5, layer.motion.compute_flow(self._points, times), flow)
            saliency = torch.where(frame_opacity > 0.5, float(layer.is_salient_object), saliency)
        return GroundTruth(image, flow, saliency if any(layer.is_salient_object for layer in self.layers) else None)

    def _composite_layers(self, times: np.ndarray) -> tuple[Tensor, list[tuple[Layer, Tensor]]]:
        image, layer_opacities = self.layers[0].render_pixels(self._points, times)[0], []
        for layer in self.layers[1:]:
            rows, columns = layer.get_bounding_slices(self._points, times, self._spacing)
            frame_opacity = torch.zeros_like(image)
            if self._points[rows, columns].numel():
                gray, opacity = layer.render_pixels(self._points[rows, columns], times)
                assert opacity is not None, "only the background may have no opacity"
                image[:, rows, columns].lerp_(gray, opacity)
                frame_opacity[:, rows, columns] = opacity
            layer_opacities.append((layer, frame_opacity))
        image.clamp_(0, 1)
        if self._flicker:
            image *= torch.from_numpy(1 - self._flicker * np.sin(times / 70) ** 2).to(image)[:, None, None]
        return image, layer_opacities
