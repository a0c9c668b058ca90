"""`spikeline.run` and `spikeline.ingest`."""

from __future__ import annotations

import os
from collections.abc import Buffer, Iterable, Mapping, Sequence
from typing import Any, cast

from spikeline.api.validation import DEVICES, check_choice
from spikeline.core.bayer import parse_bayer
from spikeline.core.events import Listener, log_notices
from spikeline.core.region import Region
from spikeline.core.units import parse_bytes, parse_names, parse_rate, parse_seconds
from spikeline.errors import ParameterError
from spikeline.parameters import format_parameter
from spikeline.pipeline.graph.loader import GraphSource
from spikeline.pipeline.graph.validation import load_graph
from spikeline.pipeline.report import Report
from spikeline.pipeline.request import RunRequest
from spikeline.pipeline.runner import execute_request
from spikeline.storage.filesystem.location import Location
from spikeline.storage.readers.in_memory import RecordingInputs, is_array, resolve_sources
from spikeline.storage.readers.options import ReaderOptions
from spikeline.storage.readers.standard_input import STANDARD_INPUT
from spikeline.storage.store.store import Store

MAX_SEGMENTS = 1024
INGEST_GRAPH = {"stages": {"spikes": {"type": "decode"}}, "save": ["spikes"]}
EXPORT_SUFFIXES = (".mp4", ".avi", ".mov", ".gif", ".png", ".tif", ".tiff", ".npy", ".csv")
LIVE_NAME = "live"

type LiveBuffers = Iterable[Buffer | tuple[int, Buffer]]


def run(
    graph: GraphSource,
    inputs: RecordingInputs | LiveBuffers,
    out: str | os.PathLike[str],
    *,
    rate: str | float | None = None,
    start: str | int | None = None,
    stop: str | int | None = None,
    stride: str | int = "20",
    crop: str | Sequence[int] | None = None,
    join: bool | None = None,
    follow: bool = False,
    idle_timeout: str | float | None = None,
    name: str | None = None,
    set: Mapping[str, Any] | None = None,
    save: str | Iterable[str] | None = None,
    precision: str | None = None,
    sensor: str | os.PathLike[str] | None = None,
    bayer: str | None = None,
    chunk: str | int | None = None,
    memory: str | float | None = None,
    segments: int = 1,
    device: str = "auto",
    executor: str = "auto",
    address: str | None = None,
    overwrite: bool = False,
    verify: bool = False,
    dry_run: bool = False,
    listener: Listener = log_notices,
    **reader_options: Any,
) -> Report:
    """Run a graph over recordings, and write its outputs to a store.

    Unfinished outputs are resumed, and complete ones are reused. If the source has only grown, or `stop` is later,
    they are extended.

    Args:
        graph: The name of a built-in graph, a YAML file, or a dict of the same form.
        inputs: Paths or URLs of files, directories, patterns or stores. Alternatively, one array or tensor of
            0 and 1 with shape (readout, y, x), which the store names "array". A live source is "-" for standard
            input, or with `follow` an iterable of packed buffers or of (sequence number, buffer) tuples.
        out: The path or URL of the store.
        rate: Read-outs a second, such as 20000 or "20kHz".
        start: The first read-out, or a time such as "1.5s".
        stop: The read-out or time to stop before.
        stride: The read-outs from one image to the next, or a time such as "50us", rounded to whole read-outs.
        crop: The pixels to compute, as (left, top, width, height) or as text with commas.
        join: Whether a directory's numbered files are parts of one recording. False is `--each`.
        follow: Whether to process one file, directory of parts or iterable while it grows. The outputs are finished
            at Ctrl-C, after `idle_timeout`, or when a live source ends.
        idle_timeout: The time without new data after which following ends, such as "10s". By default there is none.
        name: The name of a live source's recording in the store; "live" by default.
        set: Parameter values by "STAGE.PARAMETER", which override those of the graph.
        save: The outputs to save, in place of the graph's own list.
        precision: "auto", "float32", "bfloat16" or "float16", for the convolutions of every network.
        sensor: A sensor profile that `calibrate` wrote.
        bayer: The pattern of a color sensor: "BGGR", "RGGB", "GBRG" or "GRBG". Images are then RGB. By default, a
            recording that shows a mosaic is refused; "none" reads it as gray.
        chunk: The number of read-outs in a task. It does not affect the result.
        memory: The memory budget of each machine, such as "4GB". By default, 75% of its memory.
        segments: The number of parts of a recording that are computed independently. Above 1, the result of a
            stateful stage is approximate.
        device: "auto", "cpu" or "cuda".
        executor: "auto", "ray" or "local". "auto" starts Ray unless the job is shorter than Ray's start-up.
        address: The Ray cluster to connect to, as "HOST:PORT" or "auto".
        overwrite: Whether to replace outputs that are out of date.
        verify: Whether to check every stored chunk, and compute the corrupt ones again.
        dry_run: Whether to return the plan and write nothing.
        listener: Called with each progress and notice event. By default, notices are logged.
        **reader_options: The layout of the files: `size`, `layout`, `bit_order`, `flip`, `key`, `frame_header`,
            `offset` and `insist`, with the values of the command-line options.

    Returns:
        What was written and what was reused.

    Raises:
        RunFailedError: Some recordings failed. The others are finished first.
        StaleOutputError: The store holds outputs that are out of date, and `overwrite` is false.
    """
    check_choice("device", device, DEVICES)
    check_choice("executor", executor, ("auto", "ray", "local"))
    check_choice("precision", precision or "auto", ("auto", "float32", "bfloat16", "float16"))
    if address and executor == "local":
        raise ParameterError(
            f"{format_parameter('address')} names a Ray cluster, "
            f"which {format_parameter('executor', executor)} would not use"
        )
    if not 1 <= segments <= MAX_SEGMENTS:
        raise ParameterError(f"{format_parameter('segments')} must be from 1 to {MAX_SEGMENTS}, not {segments}")
    saved_outputs = None if save is None else parse_names(save)
    if sensor is not None and not (sensor := Location.from_path(sensor).local_path):
        raise ParameterError(f"{format_parameter('sensor')} must be a file that every worker can read, not a URL")
    options = {"precision": precision, "sensor": sensor, "bayer": parse_bayer(bayer)}
    shared_params = {key: value for key, value in options.items() if value}
    request = RunRequest(
        graph=load_graph(graph, set, saved_outputs, shared_params),
        store=_parse_store(out),
        reader_options=ReaderOptions.parse(**reader_options),
        rate=None if rate is None else parse_rate(rate),
        start=start,
        stop=stop,
        stride=stride,
        chunk=chunk,
        crop=None if crop is None else Region.parse(crop),
        memory_bytes=None if memory is None else max(1, parse_bytes(memory)),
        segment_count=segments,
        overwrite=overwrite,
        verify=verify,
        device=device,
        executor=executor,
        address=address,
        dry_run=dry_run,
    )
    timeout_seconds = None if idle_timeout is None else parse_seconds(idle_timeout)
    followed = _select_followed_input(inputs, follow=follow)
    if name is not None and (followed is None or isinstance(followed, Location)):
        raise ParameterError(f"{format_parameter('name')} applies only to a live source")
    if followed is not None:
        from spikeline.pipeline.follower import follow_buffers, follow_location  # other runs start faster without it

        if isinstance(followed, Location):
            return follow_location(request, followed, listener, idle_timeout=timeout_seconds, join=join)
        return follow_buffers(request, followed, listener, idle_timeout=timeout_seconds, name=name or LIVE_NAME)
    if idle_timeout is not None:
        raise ParameterError(f"{format_parameter('idle_timeout')} needs {format_parameter('follow', True)}")
    with resolve_sources(
        cast(RecordingInputs, inputs), request.reader_options, join=join, out=request.store.root
    ) as sources:
        return execute_request(request, sources, listener)


def ingest(inputs: RecordingInputs | LiveBuffers, out: str | os.PathLike[str], **options: Any) -> Report:
    """Store recordings as chunked, bit-packed spikes, which `run` accepts as input.

    Args:
        inputs: The recordings, as for `run`.
        out: The path or URL of the store.
        **options: The keyword arguments of `run`.
    """
    return run(INGEST_GRAPH, inputs, out, **options)


def _parse_store(out: str | os.PathLike[str]) -> Store:
    """Return the store at `out`. A new one is refused if its name has the suffix of an exported file."""
    store = Store(Location.from_path(out))
    if store.root.name.lower().endswith(EXPORT_SUFFIXES) and not store.root.stat():
        raise ParameterError(
            f"{format_parameter('out', store.root.name)} must name a store, which is a directory such as results.zarr; "
            "`export` then writes videos, images and tables from it"
        )
    return store


def _select_followed_input(inputs: Any, *, follow: bool) -> Location | LiveBuffers | str | None:
    """Return the path or the live source that a run follows, or None if its inputs are finished recordings."""
    items = inputs if isinstance(inputs, list | tuple) else [inputs]
    paths = [item for item in items if isinstance(item, str | os.PathLike | Location)]
    if not follow and STANDARD_INPUT not in paths:
        return None
    if not paths and isinstance(inputs, Iterable) and not is_array(inputs) and not isinstance(inputs, Buffer):
        return inputs
    if len(paths) != 1 or len(items) != 1:
        raise ParameterError(
            "a run follows exactly one input: a file, a directory of parts, standard input, or an iterable of buffers"
        )
    return STANDARD_INPUT if paths == [STANDARD_INPUT] else Location.from_path(paths[0])
