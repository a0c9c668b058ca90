"""Takes a request through its checks, its plan and its execution to a report."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from spikeline.core.events import Listener, NoticeEvent
from spikeline.core.series import CLIP_STRIDE
from spikeline.core.units import format_bytes
from spikeline.errors import SpikelineError
from spikeline.pipeline.execution.scheduler import Scheduler
from spikeline.pipeline.execution.worker_pool import WorkerClient, WorkerPool
from spikeline.pipeline.executors.base import Executor
from spikeline.pipeline.executors.selection import select_executor
from spikeline.pipeline.graph.dag import Graph
from spikeline.pipeline.planning.chunk_size import estimate_memory
from spikeline.pipeline.planning.placement import Placement, WorkerSpec
from spikeline.pipeline.planning.recording_plan import RecordingPlan
from spikeline.pipeline.planning.recording_status import (
    RecordingStatus,
    ShortCaptureError,
    check_not_stale,
    get_recording_statuses,
)
from spikeline.pipeline.planning.run_plan import RunPlan, build_run_plan, has_pending_work
from spikeline.pipeline.planning.tasks import ChunkShape, WorkerConfig
from spikeline.pipeline.report import Report, RunFailedError
from spikeline.pipeline.request import RunRequest
from spikeline.stages.runtime.gpu_devices import UnusableGpuError, make_cuda_unavailable_error
from spikeline.storage.readers.discovery import RecordingSource
from spikeline.storage.store.store import Store

MAX_CHECKED_INPUTS = 16  # one from each directory, which a worker must reach when it starts


def execute_request(request: RunRequest, sources: list[RecordingSource], listener: Listener) -> Report:
    """Run `request` on `sources`. If its device is "auto" and the workers cannot use their GPUs, the CPU runs.

    Raises:
        RunFailedError: Some recordings failed. The others are finished.
    """
    return run_with_cpu_fallback(lambda request: _plan_and_execute(request, sources, listener), request, listener)


def run_with_cpu_fallback(execute: Callable[[RunRequest], Report], request: RunRequest, listener: Listener) -> Report:
    """Call `execute(request)`, and again for the CPU if the device is "auto" and the workers cannot use their GPUs."""
    try:
        return execute(request)
    except UnusableGpuError as error:
        if request.device != "auto":
            raise make_cuda_unavailable_error(str(error)) from None
        listener(NoticeEvent(f"{error}; running on the CPU"))
    return execute(replace(request, device="cpu"))


def _plan_and_execute(request: RunRequest, sources: list[RecordingSource], listener: Listener) -> Report:
    start_time, store = time.monotonic(), request.store
    _ = request.stage_identities  # bad weights stop the whole run, not each recording in turn
    store.check_writable(repair=request.verify)
    statuses, errors = get_recording_statuses(request, sources)
    skipped = {name: error for name, error in errors.items() if statuses and isinstance(error, ShortCaptureError)}
    for name, error in skipped.items():
        listener(NoticeEvent(f"skipped {name}: {error}"))
        del errors[name]
    if not request.dry_run:
        check_not_stale(request, statuses)
    for text in summarize_reader_notes(statuses):
        listener(NoticeEvent(text))
    graph = _select_nodes_to_run(request, statuses)
    with select_executor(request, graph, statuses, listener) as executor:
        plan = build_run_plan(request, statuses, errors, executor.place_workers(graph, request.device))
        names = [source.name for source in sources]
        report = Report(str(store.root), str(plan), names, failed=dict(plan.errors), dry_run=request.dry_run)
        report.skipped = {name: str(error) for name, error in skipped.items()}
        if not request.dry_run:
            plan.check_disk_space()
            for recording in plan.recordings:
                if not has_pending_work(request, recording.status):
                    report.add_finished_recording(recording.status, set())
            if plan.pending_recordings or (plan.recordings and not store.exists()):
                store.create()
            if plan.pending_recordings:
                try:
                    _execute_plan(plan, executor, report, listener)
                finally:
                    save_report(store, report, start_time)
    if report.failed and not (request.dry_run and plan.recordings):
        raise RunFailedError(report)
    return report


def save_report(store: Store, report: Report, start_time: float) -> None:
    """Set the duration of `report` from the `time.monotonic` of its start, and write it to `store`."""
    report.seconds = time.monotonic() - start_time
    with contextlib.suppress(SpikelineError):  # a full disk has already been reported
        store.write_report(report.to_json())


def summarize_reader_notes(statuses: Sequence[RecordingStatus]) -> list[str]:
    """Return one line for each set of recordings that were read alike."""
    texts_by_topic: dict[object, list[str]] = {}
    for status in statuses:
        for note in status.recording.notes:
            if status.is_growing and note.text.startswith("dropped the last"):  # the frame is not complete yet
                continue
            texts_by_topic.setdefault(note.topic, []).append(note.text)
    return [first + (f"; likewise {len(rest):,} more" if rest else "") for first, *rest in texts_by_topic.values()]


def _select_nodes_to_run(request: RunRequest, statuses: Sequence[RecordingStatus]) -> Graph:
    if request.verify and statuses:  # the corruption that it finds may need any stage
        return request.graph
    return Graph({node.name: node for status in statuses for node in status.nodes_to_compute}, request.graph.save)


def _execute_plan(plan: RunPlan, executor: Executor, report: Report, listener: Listener) -> None:
    request, plans = plan.request, plan.pending_recordings
    graph = _select_nodes_to_run(request, [recording.status for recording in plans])
    with open_worker_pool(request, graph, plan.placement, plans, executor, report, listener) as pool:
        Scheduler(plan, pool, report, listener).run()


@contextlib.contextmanager
def open_worker_pool(
    request: RunRequest,
    graph: Graph,
    placement: Placement,
    plans: Sequence[RecordingPlan],
    executor: Executor,
    report: Report,
    listener: Listener,
) -> Iterator[WorkerPool]:
    """Start `executor`, and yield the pool for the nodes of `graph`. At the exit, its workers are added to `report`.

    The workers check that they reach the inputs of `plans`, and plan a GPU's memory for their chunks.
    """
    statuses, nodes = [recording.status for recording in plans], graph.nodes.values()
    chunk_shapes = frozenset(shape for recording in plans for shape in _iter_chunk_shapes(recording))
    with contextlib.ExitStack() as stack:
        probe, input_by_directory = None, {}
        if executor.has_remote_workers:
            probe = request.store.create_probe_file()
            stack.callback(probe.remove)
            input_by_directory = {status.source.location.parent: status.source.location for status in statuses}
        stack.enter_context(executor.start())

        def start_worker(spec: WorkerSpec) -> WorkerClient:
            own_nodes = (node for node in nodes if node.is_inlined or placement.get_pool_name(node) == spec.pool_name)
            config = WorkerConfig(
                stages={node.name: node.stage for node in own_nodes},
                stage_identities=request.stage_identities,
                store_probe=probe,
                input_locations=tuple(input_by_directory.values())[:MAX_CHECKED_INPUTS],
                device=spec.device,
                thread_count=spec.thread_count,
                gpu_fraction=spec.gpu_fraction,
                chunk_shapes=chunk_shapes,
            )
            return executor.start_worker(spec, config)

        def find_new_workers(specs: Sequence[WorkerSpec]) -> list[WorkerSpec]:
            new_specs = executor.place_new_workers(graph, replace(placement, workers=tuple(specs)))
            return _select_workers_with_memory(request, replace(placement, workers=tuple(new_specs)), plans, listener)

        pool = WorkerPool(placement.workers, start_worker, listener, find_new_workers)
        try:
            yield pool
        finally:
            pool.close()
            report.workers = [{"pool": w.spec.pool_name} | w.description for w in pool.workers if w.description]
            report.replaced_workers = pool.replaced_worker_count


def _select_workers_with_memory(
    request: RunRequest, placement: Placement, plans: Sequence[RecordingPlan], listener: Listener
) -> list[WorkerSpec]:
    """Return the workers of `placement` whose nodes have the memory for the chunks that `plans` already have."""
    if not placement.workers or not plans:
        return list(placement.workers)
    plan = max(plans, key=lambda plan: plan.memory.required_bytes if plan.memory else 0)
    selected: list[WorkerSpec] = []
    for node in dict.fromkeys(spec.node for spec in placement.workers):
        specs = tuple(spec for spec in placement.workers if spec.node == node)
        memory = estimate_memory(request, plan.status, replace(placement, workers=specs), plan.chunk_size)
        if memory.required_bytes <= memory.budget_bytes:
            selected += specs
        else:
            available, required = format_bytes(memory.budget_bytes), format_bytes(memory.required_bytes)
            listener(NoticeEvent(f"a new node has {available} of memory, and the run needs {required}; not using it"))
    return selected


def _iter_chunk_shapes(plan: RecordingPlan) -> Iterator[ChunkShape]:
    """Yield the shape of a chunk for each stage of the recording that may run on a GPU."""
    status = plan.status
    for node in status.nodes_to_compute:
        if node.stage.uses_gpu:
            series = node.get_computed_series(status.series)[node.first_edge]
            image_count = min(plan.chunk_size // series.readouts.step, len(series))
            context_length = max(map(sum, status.graph.get_task_inputs(node).values()))
            yield ChunkShape(
                pixel_count=series.height * series.width,
                image_count=image_count,
                input_readout_count=min(
                    plan.chunk_size + context_length,
                    image_count * (context_length + CLIP_STRIDE),
                    len(status.context.readouts),
                ),
            )
