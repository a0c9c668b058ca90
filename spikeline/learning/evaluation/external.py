"""Scores the image files or arrays of another method, by the protocol of a store's outputs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from spikeline.core.series import IMAGE, SALIENCY, Kind
from spikeline.core.units import format_count
from spikeline.errors import InputError
from spikeline.learning.evaluation.ground_truth import EvaluationCase, EvaluationSet
from spikeline.learning.evaluation.image_files import ExternalImage, match_images, open_images
from spikeline.learning.evaluation.scorer import Scorer
from spikeline.parameters import format_parameter
from spikeline.storage.filesystem.location import Location

BRIGHTNESS_TOLERANCE = 1.2  # a larger ratio of the mean brightness to that of the truth suggests another scale
# So does a maximum value, relative to white, outside this range. It applies where there is no true image.
MIN_PEAK, MAX_PEAK = 0.005, 2.0


@dataclass
class ExternalSubject:
    """The images of another method, matched to the ground truth.

    Attributes:
        label: The name of its row.
        source: An array, or a file or directory.
        truth: The ground truth, or None if every image is scored by itself.
        white: The value of white, after integers are scaled to 0 to 1.
    """

    label: str
    source: Location | np.ndarray
    truth: EvaluationSet | None
    white: float

    def __post_init__(self) -> None:
        self._images_by_case = match_images(self.source, self.truth.cases) if self.truth else {}
        self._unmatched_images = [] if self.truth else open_images(self.source)
        self._brightness_sums = np.zeros(2)  # of the images, and of their ground truth
        self._peak = 0.0  # the maximum value of the images, relative to white

    def score(self, scorer: Scorer) -> list[str]:
        """Add the scores to `scorer`, and return notes on the protocol and on what was not scored."""
        notes = [f"{self.label}: integers scaled to 0-1, then divided by {self.white:g} and clipped to 0-1."]
        provenance = {"white": self.white}
        if not self.truth:
            items = ((self._read_image(image, is_color=True), None) for image in self._unmatched_images)
            scorer.score_items((self.label, IMAGE.name, IMAGE), self.label, items, provenance)
            return notes + self._describe_scale()
        for case in self.truth.cases:
            if case.name in self._images_by_case:
                kind = IMAGE if IMAGE in case.ground_truth_readers else SALIENCY
                scorer.score_items((self.label, kind.name, kind), case.name, self._read_pairs(case, kind), provenance)
        true_count = sum(len(case.key_readouts) for case in self.truth.cases)
        if missing_count := true_count - sum(map(len, self._images_by_case.values())):
            notes.append(f"{self.label} lacks {missing_count:,} of the truth's {format_count(true_count, 'image')}.")
        return notes + self._describe_scale()

    def _describe_scale(self) -> list[str]:
        """Return a note if the images that were read suggest another value of white."""
        brightness, true_brightness = self._brightness_sums
        remedy = f"if its white is not {self.white:g}, give {format_parameter('white')}."
        if true_brightness and not 1 / BRIGHTNESS_TOLERANCE < brightness / true_brightness < BRIGHTNESS_TOLERANCE:
            return [f"{self.label} is {brightness / true_brightness:.2f} times as bright as the truth; {remedy}"]
        if not true_brightness and self._peak and not MIN_PEAK < self._peak < MAX_PEAK:
            return [f"{self.label} has a maximum of {self._peak * self.white:.3g}; {remedy}"]
        return []

    def _read_pairs(self, case: EvaluationCase, kind: Kind) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for readout, image in self._images_by_case[case.name].items():
            target = case.ground_truth_readers[kind](readout)
            values = self._read_image(image, is_color=target.ndim == 3)
            if values.ndim != target.ndim:
                raise InputError(f"{image.name} is gray, but its ground truth is RGB")
            if values.shape != target.shape:
                sizes = [f"{array.shape[1]}x{array.shape[0]}" for array in (values, target)]
                raise InputError(f"{image.name} is {sizes[0]}, but its ground truth is {sizes[1]}")
            if kind == IMAGE:
                self._brightness_sums += values.mean(), target.mean()
            yield values, target

    def _read_image(self, image: ExternalImage, *, is_color: bool) -> np.ndarray:
        values = image.read(is_color)
        if not np.isfinite(values).all():
            raise InputError(f"{image.name} contains NaN or infinity")
        self._peak = max(self._peak, float(values.max()) / self.white)
        return values / self.white
