"""`spikeline.doctor`. The self-test and the speed come from real runs on a simulated recording."""

from __future__ import annotations

import platform
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import numpy as np

import spikeline
from spikeline.api.run import run
from spikeline.api.validation import DEVICES, check_choice
from spikeline.core.events import Event, NoticeEvent, ProgressEvent
from spikeline.core.series import CLIP_LENGTH, CLIP_STRIDE
from spikeline.core.units import format_bytes
from spikeline.pipeline.executors.local_resources import get_local_resources
from spikeline.stages.runtime import gpu_devices

LIBRARIES = ("torch", "triton", "ray", "numpy", "numba", "zarr", "fsspec", "pydantic")
FRAME_SIZE = 400, 250  # width and height
RUN_OPTIONS: dict[str, Any] = {"executor": "local", "insist": True}
SIMULATED_READOUTS = 200  # repeated to fill the recording
# Images in each chunk, and the chunk count. The first chunk is not timed, since it loads and compiles kernels.
CPU_WORKLOAD, GPU_WORKLOAD = (2, 4), (32, 24)


@dataclass(frozen=True, repr=False)
class InstallationReport:
    """The result of `doctor`. It prints as the command's output.

    Attributes:
        lines: One line for each of the versions, cores, memory, GPUs, self-test and speed.
    """

    lines: list[str]

    def __repr__(self) -> str:
        return "\n".join(self.lines)


def doctor(device: str = "auto", *, log: Callable[[str], object] = lambda line: None) -> InstallationReport:
    """Collect what a bug report needs: versions, cores, memory, GPUs, the GPU self-test's result and a speed.

    Args:
        device: "auto", "cpu" or "cuda", as for `run`.
        log: Called with each line as soon as it is known.
    """
    check_choice("device", device, DEVICES)
    lines = []
    for line in diagnose_installation(device):
        lines.append(line)
        log(line)
    return InstallationReport(lines)


def diagnose_installation(device: str) -> Iterator[str]:
    """Yield the report's lines for `device`. The lines that need a run come last, because a run may fail."""
    yield f"spikeline  {spikeline.__version__}, Python {platform.python_version()}, {platform.platform()}"
    yield f"libraries  {', '.join(f'{name} {_get_version(name)}' for name in LIBRARIES)}"
    resources = get_local_resources(detect_gpus=False)
    yield f"cores      {resources.cpu_count}"
    yield f"memory     {format_bytes(resources.memory_bytes)} for a run"
    yield from [f"GPU        {gpu.describe()}" for gpu in gpu_devices.list_gpus()] or ["GPU        none found"]
    with tempfile.TemporaryDirectory(prefix="spikeline-") as directory:
        on_gpu = False
        if device == "cuda" or (device == "auto" and gpu_devices.count_usable_gpus()):
            on_gpu, outcome = _run_self_test(Path(directory), device)
            yield f"self-test  {outcome}"
        else:
            yield "self-test  not run: it needs a GPU"
        rate = _measure_image_rate(Path(directory), "cuda" if on_gpu else "cpu")
        size, processor = "x".join(map(str, FRAME_SIZE)), "GPU" if on_gpu else "CPU"
        yield f"speed      {rate:,.1f} images a second: reconstruct, {size}, on the {processor}"


def _get_version(name: str) -> str:
    try:
        return version(name)
    except PackageNotFoundError:
        return "not installed"


def _run_self_test(directory: Path, device: str) -> tuple[bool, str]:
    """Start every network. Return whether they ran on the GPU, and the self-test's outcome."""
    events: list[Event] = []
    recording = _write_recording(directory / "short.dat", CLIP_LENGTH)
    report = run(
        "full",
        recording,
        directory / "short.zarr",
        device=device,
        size=FRAME_SIZE,
        listener=events.append,
        **RUN_OPTIONS,
    )
    (worker,) = report.workers
    if worker["device"] == "cpu":
        notices = (event.text for event in events if isinstance(event, NoticeEvent))
        return False, "; ".join(notice for notice in notices if "GPU" in notice)
    return True, f"{worker.get('notice', 'passed')} ({worker['self_test_seconds']:.1f} s)"


def _measure_image_rate(directory: Path, device: str) -> float:
    """Return images a second, from the first commit to the last."""
    commit_times: dict[float, float] = {}  # by the number of committed read-outs

    def record_commit(event: Event) -> None:
        if isinstance(event, ProgressEvent) and event.done:
            commit_times.setdefault(event.done, time.perf_counter())

    chunk_images, chunk_count = CPU_WORKLOAD if device == "cpu" else GPU_WORKLOAD
    recording = _write_recording(directory / "long.dat", CLIP_LENGTH + (chunk_images * chunk_count - 1) * CLIP_STRIDE)
    store, chunk = directory / "long.zarr", chunk_images * CLIP_STRIDE
    run(
        "reconstruct",
        recording,
        store,
        device=device,
        size=FRAME_SIZE,
        chunk=chunk,
        listener=record_commit,
        **RUN_OPTIONS,
    )
    first, last = min(commit_times), max(commit_times)
    return (last - first) / CLIP_STRIDE / (commit_times[last] - commit_times[first])


def _write_recording(file: Path, readout_count: int) -> Path:
    from spikeline.stages.learned.self_test import simulate_spikes

    packed = simulate_spikes(min(readout_count, SIMULATED_READOUTS), *FRAME_SIZE[::-1]).packed
    np.resize(packed, (readout_count, *packed.shape[1:])).tofile(file)
    return file
