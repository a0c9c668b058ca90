"""Scores stored outputs one item at a time, so that memory use does not depend on their length."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from spikeline.core.series import CLIP_STRIDE, FLOW, IMAGE, KINDS, SALIENCY, Kind
from spikeline.errors import InputError
from spikeline.learning.evaluation.ground_truth import EvaluationCase
from spikeline.learning.evaluation.metrics import image as image_metrics
from spikeline.learning.evaluation.metrics.perceptual import PerceptualMetrics
from spikeline.learning.evaluation.metrics.running_mean import RunningMeans
from spikeline.learning.evaluation.metrics.saliency import SaliencyScores
from spikeline.parameters import format_parameter
from spikeline.storage.exports.alignment import format_readouts
from spikeline.storage.store.output import Output
from spikeline.storage.store.output_reader import OutputReader

type RowKey = tuple[str, str, Kind]


@dataclass
class ScoreRow:
    """The scores of one output of one subject."""

    subject: str
    output: str
    kind: Kind
    overall_means: RunningMeans  # over the items of every recording
    scores_by_recording: dict[str, dict[str, Any]] = field(default_factory=dict)


@dataclass
class Scorer:
    """Accumulates scores in `rows`, by subject, output name and kind."""

    perceptual: PerceptualMetrics
    rows: dict[RowKey, ScoreRow] = field(default_factory=dict)

    def score_output(self, subject: str, output: Output, case: EvaluationCase) -> None:
        """Score an output, and add the result to `rows`.

        Args:
            subject: The label of the graph or store that produced `output`.
            output: A finished image, flow or saliency output.
            case: The ground truth. If it has no image, `perceptual` must hold only no-reference metrics.
        """
        series, reader = output.record.series, OutputReader(output)
        kind = KINDS[series.kind.name]  # gray and RGB images share their metrics
        read_ground_truth = case.ground_truth_readers.get(kind)
        # The true flow spans `CLIP_STRIDE` read-outs.
        unit = {IMAGE: case.gain, FLOW: series.readouts.step / CLIP_STRIDE}.get(kind, 1)
        items = (
            (
                reader.read_values(readout).astype(np.float64) / unit,
                read_ground_truth(readout)[series.region.slices] if read_ground_truth else None,
            )
            for readout in _select_readouts(output, case)
        )
        provenance = {"gain": case.gain, "recipe": output.record.recipe}
        self.score_items((subject, output.directory.name, kind), case.name, items, provenance)

    def score_items(
        self,
        key: RowKey,
        recording: str,
        items: Iterable[tuple[np.ndarray, np.ndarray | None]],
        provenance: dict[str, Any],
    ) -> None:
        """Score the items of one recording, and add the result to the row `key`.

        Args:
            key: The subject, the output's name, and `IMAGE`, `FLOW` or `SALIENCY`.
            recording: The name under which the row lists the scores.
            items: Each item and its ground truth, as `EvaluationCase.ground_truth_readers` returns it, or None.
            provenance: Further JSON values to list with the scores.
        """
        kind = key[2]
        means = SaliencyScores() if kind == SALIENCY else RunningMeans()
        for values, target in items:
            if kind == IMAGE:
                means.add_scores(**self._score_image(values, target))
                continue
            assert target is not None
            if isinstance(means, SaliencyScores):
                means.add_maps(values[None].clip(0, 1).astype(np.float64), target[None] > 0.5)
            else:
                error = image_metrics.compute_end_point_error(_convert_item(values), _convert_item(target))
                means.add_scores(end_point_error=error.item())
        row = self.rows.setdefault(key, ScoreRow(*key, type(means)()))
        row.overall_means.merge(means)
        row.scores_by_recording[recording] = {"items": means.item_count, "scores": means.get_means(), **provenance}

    def _score_image(self, values: np.ndarray, true_values: np.ndarray | None) -> dict[str, float]:
        image = _convert_item(values).clamp(0, 1)
        if true_values is None:
            return self.perceptual(image, None)
        if min(values.shape[:2]) < image_metrics.SSIM_WINDOW:
            raise InputError(
                f"a {values.shape[1]}x{len(values)} image is too small for SSIM, "
                f"which needs {image_metrics.SSIM_WINDOW} pixels a side"
            )
        target = _convert_item(true_values).clamp(0, 1)  # quantization can round a stored rate above white
        scores = {
            "psnr": image_metrics.compute_psnr(image.flatten(0, -2), target.flatten(0, -2)).item(),
            "ssim": image_metrics.compute_ssim(image, target).mean().item(),
        }
        return scores | self.perceptual(image, target)


def _convert_item(values: np.ndarray) -> torch.Tensor:
    """Convert (y, x) or (y, x, component) to float64 (y, x) or (component, y, x)."""
    tensor = torch.from_numpy(values).double()
    return tensor.movedim(2, 0) if tensor.ndim == 3 else tensor


def _select_readouts(output: Output, case: EvaluationCase) -> list[int]:
    """Return the read-outs to score. Raise `InputError` if `case` is not the ground truth of `output`."""
    record, series = output.record, output.record.series
    size, readouts = (series.width, series.height), series.readouts
    output.check_finished()
    if case.content_hash not in (None, record.source_content):
        raise InputError(
            f"{output.directory} was made from {record.source}, whose spikes are not {case.spikes_location}"
        )
    width, height = expected_size = case.reader_options.size or (series.region.right, series.region.bottom)
    if series.region.right > width or series.region.bottom > height or (not series.offset and size != expected_size):
        raise InputError(f"{output.directory} is {size[0]}x{size[1]}, but its ground truth is {width}x{height}")
    if (
        case.ground_truth_readers
        and series.kind.name == IMAGE.name
        and bool(series.kind.components) != bool(case.bayer)
    ):
        raise InputError(
            f"{output.directory} and its ground truth are not both gray or both RGB; "
            f"run with {format_parameter('bayer', case.bayer or 'none')}"
        )
    key_readouts = case.key_readouts if case.ground_truth_readers else readouts
    # Skip the flow of the first clip, which has no previous clip.
    first_readout = max(readouts[0], key_readouts[0]) + CLIP_STRIDE if series.kind == FLOW else 0
    common_readouts = [readout for readout in key_readouts if readout >= first_readout and readout in readouts]
    if not common_readouts:
        raise InputError(
            f"{output.directory} has nothing to score: it is at read-outs {format_readouts(readouts)}, "
            f"and its ground truth at {format_readouts(case.key_readouts)}; run the whole recording with "
            f"{format_parameter('start', case.get_start_readout(readouts.step))}, "
            "or evaluate the graph instead of the store"
        )
    return common_readouts
