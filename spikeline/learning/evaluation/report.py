"""Evaluation results and their protocol, formatted as a table or as JSON."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import spikeline
from spikeline.learning.evaluation.metrics.image import MAX_PSNR
from spikeline.learning.evaluation.scorer import ScoreRow

METRIC_COLUMNS = {  # by metric: the column heading and the number of decimals
    "psnr": ("PSNR", 2),
    "ssim": ("SSIM", 3),
    "lpips": ("LPIPS", 3),
    "niqe": ("NIQE", 2),
    "brisque": ("BRISQUE", 2),
    "end_point_error": ("EPE", 3),
    "mae": ("MAE", 3),
    "max_f": ("max F", 3),
    "mean_f": ("mean F", 3),
    "s_measure": ("S", 3),
}
METRIC_PROTOCOLS = {
    "psnr": f"PSNR (dB, at most {MAX_PSNR}) and SSIM: as scikit-image's defaults give them, on whole frames.",
    "lpips": "LPIPS: torchmetrics' (AlexNet, version 0.1), with gray as three equal channels.",
    "niqe": "NIQE: the authors' model, on the 8-bit luma.",
    "brisque": "BRISQUE: piq's, with the authors' MATLAB model, on the 8-bit luma.",
    "end_point_error": "EPE: the flow's mean end-point error in pixels, without the first image, which has no flow.",
    "mae": "Saliency: maps are not normalized. Maximum and mean F (beta squared 0.3) are of the mean curve "
    "over 255 thresholds; S is the S-measure.",
}


def format_score(name: str, score: float) -> str:
    """Format `score` with the precision of the metric `name`."""
    return f"{score:.{METRIC_COLUMNS[name][1]}f}"


def format_markdown_table(cell_rows: Sequence[Sequence[str]]) -> str:
    """Format `cell_rows`, of which the first holds the headings. Columns are padded for display in a terminal."""
    widths = [max(map(len, column)) for column in zip(*cell_rows, strict=True)]
    table_rows = [cell_rows[0], ["-" * width for width in widths], *cell_rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, cell_row, widths))} |" for cell_row in table_rows)


def describe_protocol(rows: Sequence[ScoreRow]) -> list[str]:
    """Return sentences that state how the scores in `rows` were computed."""
    image_results = (result for row in rows if row.kind.name == "image" for result in row.scores_by_recording.values())
    gains = ", ".join(f"{gain:g}" for gain in sorted({result["gain"] for result in image_results if "gain" in result}))
    scaling = [f"Images of stores and graphs: divided by the gain ({gains}) and clipped to 0-1."] if gains else []
    methods = [METRIC_PROTOCOLS[name] for name in _list_metric_names(rows) if name in METRIC_PROTOCOLS]
    return [*scaling, *methods, "Each score is a mean over all the items scored."]


@dataclass(frozen=True, repr=False)
class Evaluation:
    """The scores of all evaluated outputs. `repr` formats them as a Markdown table, followed by the protocol."""

    rows: list[ScoreRow]
    notes: list[str]  # the source of the ground truth, and what was not scored

    def __repr__(self) -> str:
        metric_names = _list_metric_names(self.rows)
        cell_rows = [["", "output", "recordings", "items", *(METRIC_COLUMNS[name][0] for name in metric_names)]]
        for row in self.rows:
            scores = row.overall_means.get_means()
            cells = (format_score(name, scores[name]) if name in scores else "" for name in metric_names)
            cell_rows.append(
                [row.subject, row.output, str(len(row.scores_by_recording)), str(row.overall_means.item_count), *cells]
            )
        return "\n".join([format_markdown_table(cell_rows), "", *self.notes, *describe_protocol(self.rows)])

    def to_json(self) -> str:
        """Return the protocol, the overall scores and each recording's scores as a JSON document."""
        results = [
            {"subject": row.subject, "output": row.output, "kind": row.kind.name, "items": row.overall_means.item_count}
            | {"scores": row.overall_means.get_means(), "recordings": row.scores_by_recording}
            for row in self.rows
        ]
        document = {
            "spikeline": spikeline.__version__,
            "protocol": self.notes + describe_protocol(self.rows),
            "results": results,
        }
        return json.dumps(document, indent=2) + "\n"


def _list_metric_names(rows: Iterable[ScoreRow]) -> list[str]:
    scored_names = {name for row in rows for name in row.overall_means.get_means()}
    return [name for name in METRIC_COLUMNS if name in scored_names]
