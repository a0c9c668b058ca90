"""`spikeline.export` and `spikeline.export_recordings`."""

from __future__ import annotations

import os
import warnings
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import fields
from typing import Any

from spikeline.core.units import parse_names
from spikeline.errors import ParameterError, SpikelineError
from spikeline.parameters import format_parameter
from spikeline.storage.exports.job import ExportJob, ExportOptions, ExportResult
from spikeline.storage.exports.selection import (
    MissingOutputError,
    NothingCommittedError,
    list_recordings,
    select_recording,
)
from spikeline.storage.filesystem.location import Location
from spikeline.storage.store.output_reader import UnfinishedWarning
from spikeline.storage.store.store import Store

RECORDING_PLACEHOLDER = "{recording}"


def export(
    store: str | os.PathLike[str],
    outputs: str | Iterable[str],
    to: str | os.PathLike[str],
    *,
    recording: str | None = None,
    format: str | None = None,
    start: str | int | None = None,
    stop: str | int | None = None,
    step: int = 1,
    rate: str | float | None = None,
    gain: float | None = None,
    gamma: float = 1.0,
    max_flow: float | None = None,
    white_balance: str | Iterable[float] = "auto",
    difference: bool = False,
    max_difference: float | None = None,
    overlay: bool = True,
    bits: int = 8,
    fps: float = 25,
    overwrite: bool = False,
    progress: Callable[[int, int], object] = lambda done_count, total_count: None,
) -> ExportResult:
    """Write one output, or several side by side, as video, images or values.

    Frames that are not committed are left out, with an `UnfinishedWarning` that names them.

    Args:
        store: The path or URL of the store.
        outputs: The names of up to eight outputs, as a list or separated by commas. "STORE:OUTPUT" names an output of
            the same recording in another store, and "STORE:RECORDING/OUTPUT" one of any recording.
        to: A local .mp4, .gif, .tif, .npy, .csv, .dat, .png or .flo file, or a directory for one file per frame.
            "{recording}" stands for the name of the recording; `export_recordings` writes all recordings.
        recording: The name of the recording; required if the store has several.
        format: The format of the files in a directory: "png" (the default) or "flo".
        start: The first read-out, or a time such as "1.5s".
        stop: The read-out or time at which to stop, exclusive.
        step: Every `step`-th frame is exported.
        rate: Read-outs per second, such as "20kHz"; the rate of the run by default.
        gain: Brightness is `(gain * firing rate) ** (1 / gamma)`. By default, the 99.5th percentile is white.
        gamma: Values above 1 brighten the shadows.
        max_flow: The flow in pixels that gets a fully saturated color; the 99.5th percentile by default.
        white_balance: For color images: "auto", "none", or the gains of red, green and blue.
        difference: Whether to write each of the later `outputs` minus the first, instead of the outputs.
        max_difference: The difference that gets a fully saturated color; the 99.5th percentile by default.
        overlay: Whether to draw saliency as a tint over the recording's image, instead of as a gray map.
        bits: 8, or 16 for one gray output or color image as PNG or TIFF.
        fps: Frames per second, for MP4 and GIF.
        overwrite: Whether to replace the file, or the same outputs' earlier frames in the directory.
        progress: Called with the number of frames that are done, and their total.

    Returns:
        The path, the exported read-outs and the exposure.

    Raises:
        ParameterError: An argument is invalid, or the format cannot hold `outputs`.
        OutputExistsError: `to` exists and may not be replaced.
        StoreError: The store cannot be read, no selected frame is committed, or `to` cannot be written.
    """
    arguments = dict(locals())
    options = ExportOptions(**{field.name: arguments[field.name] for field in fields(ExportOptions)})
    opened_store = Store.open(Location.from_path(store))
    recording = select_recording(opened_store, recording)
    return ExportJob(opened_store, recording, _fill_placeholder(to, recording), options).write(progress)


def export_recordings(
    store: str | os.PathLike[str],
    outputs: str | Iterable[str],
    to: str | os.PathLike[str],
    *,
    progress: Callable[[int, int], object] = lambda done_count, total_count: None,
    **options: Any,
) -> dict[str, ExportResult]:
    """Export every recording of a store, each with its own automatic exposure.

    All recordings and destinations are checked before the first is written. A recording that lacks one of `outputs`,
    or has no frame committed, is skipped with an `UnfinishedWarning`, unless that is so of all.

    Args:
        store: The path or URL of the store.
        outputs: As for `export`.
        to: As for `export`, with "{recording}" where each recording's name goes, as in "videos/{recording}.mp4".
        progress: Called with the number of frames that are done, and their total over all recordings.
        **options: Further keyword arguments of `export`, except `recording`.

    Returns:
        The result of each export, by recording.
    """
    if RECORDING_PLACEHOLDER not in os.fspath(to):
        raise ParameterError(
            f"{format_parameter('to')} must contain {RECORDING_PLACEHOLDER}, as in videos/{RECORDING_PLACEHOLDER}.mp4"
        )
    opened_store = Store.open(Location.from_path(store))
    export_options = ExportOptions(outputs=parse_names(outputs), **options)
    jobs: deque[tuple[str, ExportJob]] = deque()
    skip_reasons: dict[str, SpikelineError] = {}
    recordings = list_recordings(opened_store)
    if len({os.path.normpath(_fill_placeholder(to, recording)) for recording in recordings}) < len(recordings):
        raise ParameterError(f"{format_parameter('to', os.fspath(to))} gives several recordings the same path")
    for recording in recordings:
        try:
            jobs.append(
                (recording, ExportJob(opened_store, recording, _fill_placeholder(to, recording), export_options))
            )
        except (MissingOutputError, NothingCommittedError) as error:
            skip_reasons[recording] = error
        except ParameterError as error:
            raise ParameterError(f"{recording}: {error}") from None
    if not jobs:
        raise next(iter(skip_reasons.values()))
    for recording, reason in skip_reasons.items():
        warnings.warn(f"skipped {recording}: {reason}", UnfinishedWarning, stacklevel=2)

    results: dict[str, ExportResult] = {}
    finished_count, total_count = 0, sum(len(job.frames) for _, job in jobs)

    def report_progress(done_count: int, _: int) -> None:
        progress(finished_count + done_count, total_count)

    while jobs:  # a job is dropped when it is done, because its readers cache chunks
        recording, job = jobs.popleft()
        results[recording] = job.write(report_progress)
        finished_count += len(job.frames)
    return results


def _fill_placeholder(to: str | os.PathLike[str], recording: str) -> str:
    template = os.fspath(to)
    # Without a suffix of its own, `to` is a directory, even if the recording's name has a dot, as in "0.5lux".
    if RECORDING_PLACEHOLDER in (name := os.path.basename(template)) and not os.path.splitext(name)[1]:
        template += "/"
    return template.replace(RECORDING_PLACEHOLDER, recording)
