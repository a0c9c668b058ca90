"""Reads, computes and writes tasks. The same class runs in a Ray actor and in the driver's own process."""

from __future__ import annotations

import platform
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from spikeline.core.hashing import hash_json
from spikeline.errors import InputError, ResourceError, SpikelineError, StageError, StoreError
from spikeline.parameters import set_parameter_formatter
from spikeline.pipeline.execution import gpu_memory, gpu_setup
from spikeline.pipeline.execution.recording_input import compute_checksums, read_frames
from spikeline.pipeline.execution.state_exchange import StateExchange
from spikeline.pipeline.execution.write_gate import WriteGate
from spikeline.pipeline.graph.dag import RECORDING_EDGE, get_port_name
from spikeline.pipeline.planning.tasks import ChunkWrite, StageCall, Task, TaskCancelledError, TaskResult, WorkerConfig
from spikeline.stages.base import Stage, State
from spikeline.stages.data.frames import Frames
from spikeline.stages.invocation import SeriesSlice, concatenate_slices, invoke_stage, move_to_host, wrap_stored_array
from spikeline.stages.learned.base import NetworkStage
from spikeline.stages.registry import format_user_traceback
from spikeline.stages.runtime import threads
from spikeline.stages.runtime.allocator import configure_allocator
from spikeline.stages.strided_invocation import Windows, select_stride
from spikeline.storage.store.output import is_replaced

type IntermediateOutputs = dict[str, SeriesSlice]


class Worker:
    """Runs tasks from several threads at once, so that reading, computing and writing overlap."""

    def __init__(self, config: WorkerConfig) -> None:
        configure_allocator()  # before this worker's threads exist
        set_parameter_formatter(config.parameter_formatter)
        self._config = config
        self._loaded_stages: dict[tuple[str, str], tuple[Stage, dict[str, Any]]] = {}
        self._states = StateExchange()
        self._gpu_memory_plan: gpu_memory.GpuMemoryPlan | None = None  # set by `start`, for networks on a GPU
        self._is_stopping = False
        self._write_gate = WriteGate()

    def start(self) -> dict[str, Any]:
        """Check that this process sees the driver's files, and load the stages.

        Returns:
            The worker's host, device and thread count, and on a GPU the result of its self-test.

        Raises:
            UnusableGpuError: Torch cannot use the GPU, its memory is too small, or plain torch fails on it.
        """
        config, host = self._config, platform.node()
        threads.set_thread_count(config.thread_count)
        self._check_files(host)
        description = {"host": host, "device": config.device, "threads": config.thread_count}
        if config.device == "cuda":
            description |= self._load_networks_on_gpu(host)
        self._create_locks()
        for name in config.stages:
            with _add_error_context(f"stage {name!r} could not start on {host}"):
                self._load_stage(name, {})
        return description

    def stop(self) -> None:
        """Let no further stage call or write begin, and return once the writes in progress have ended."""
        self._is_stopping = True
        self._write_gate.close()

    def run(
        self, task: Task, fetch_inputs: Callable[[], Sequence[IntermediateOutputs]]
    ) -> tuple[TaskResult, IntermediateOutputs]:
        """Run `task`, and make its data and then its state durable.

        Args:
            task: The task.
            fetch_inputs: Returns the intermediate outputs of the task's dependencies.

        Returns:
            The result for the driver, and the intermediate outputs for later tasks.
        """
        result = TaskResult()
        state_specs = {call.stage_name: call.state_spec for call in task.stage_calls if call.state_spec}
        unpublished_specs = dict(state_specs)
        states: dict[str, State] = {}
        try:
            with _measure_seconds(result, "(read)"):
                slices = _read_inputs(task, fetch_inputs())
                if task.checksum_ranges:
                    result.source_checksums += compute_checksums(task, slices[RECORDING_EDGE])
            if not self._overlaps_tasks:
                # Wait for the states before acquiring `_compute_lock`: the previous task needs it to produce them.
                states = {name: self._states.load(name, spec) for name, spec in state_specs.items()}
            with self._compute_lock:
                for call in task.stage_calls:
                    name = call.stage_name
                    if call.state_spec and name not in states:
                        states[name] = self._states.load(name, call.state_spec)
                    with self._stage_locks[name], _measure_seconds(result, name):
                        outputs, state = self._call_stage(task, call, slices, states.get(name), result)
                    if state is not None:
                        states[name] = state
                        self._states.publish(name, unpublished_specs.pop(name), state)
                    # A stored input was read with its context, even if its stage runs again for another output.
                    slices |= {edge: output for edge, output in outputs.items() if edge not in task.stored_inputs}
                keeps_frames = any(write.array.has_residuals for write in task.writes.values())
                frames = slices[RECORDING_EDGE] if keeps_frames else None
                slices = {edge: move_to_host(slices[edge]) for edge in (*task.writes, *task.intermediate_outputs)}
                arrays = {edge: _select_stored_items(slices[edge], write) for edge, write in task.writes.items()}
        finally:
            for name, spec in unpublished_specs.items():
                self._states.publish(name, spec, None)
        with self._write_gate.admit_writer(), _measure_seconds(result, "(write)"):
            for edge, write in task.writes.items():
                if is_replaced(write.array):
                    raise StoreError(f"{write.array.directory.parent} was replaced or removed during the run")
                write.array.write(write.items.start, arrays[edge], frames)
            for name, spec in state_specs.items():
                if spec.output_boundary is not None:
                    spec.checkpoints.save(spec.output_boundary, states[name])
        return result, {edge: slices[edge] for edge in task.intermediate_outputs}

    def run_merge(self, merge: Callable[[], None]) -> None:
        """Call `merge`, which writes a shard, unless this worker was stopped."""
        with self._write_gate.admit_writer():
            merge()

    def _check_files(self, host: str) -> None:
        config = self._config
        if config.store_probe and not config.store_probe.stat():
            raise StoreError(
                f"a worker on {host} cannot reach the store {config.store_probe.parent.parent}; "
                "use a filesystem that all nodes share, or an object store"
            )
        for location in config.input_locations:
            if not location.stat():
                raise InputError(f"a worker on {host} cannot reach the input {location}")
        for name, stage in config.stages.items():
            with _add_error_context(f"stage {name!r} could not start on {host}"):
                expected = config.stage_identities[name]
                if any(hash_json(expected[key]) != hash_json(value) for key, value in stage.identity().items()):
                    raise InputError("its files there differ from the driver's")

    def _load_networks_on_gpu(self, host: str) -> dict[str, Any]:
        """Plan the GPU's memory and load the networks, which run their self-tests. Never run on a GPU."""
        config = self._config
        networks = {name: stage for name, stage in config.stages.items() if isinstance(stage, NetworkStage)}
        with gpu_setup.check_gpu_usable(host) as gpu_name:
            if not networks:
                return {"device": gpu_name}
            free_bytes = gpu_memory.measure_free_bytes(config.gpu_fraction)
            self._gpu_memory_plan = gpu_memory.plan_gpu_memory(networks.values(), config.chunk_shapes, free_bytes)
            loaded = {name: cast(NetworkStage, self._load_stage(name, {})[0]) for name in networks}
        return {"device": gpu_name} | gpu_setup.describe_self_tests(gpu_name, loaded)

    def _create_locks(self) -> None:
        """A CPU computes one task at a time. On a GPU with enough memory, each network works on another task."""
        config, plan = self._config, self._gpu_memory_plan
        self._overlaps_tasks = config.device == "cuda" and (not plan or plan.overlap)  # Never run on a GPU.
        self._compute_lock = nullcontext() if self._overlaps_tasks else threading.Lock()
        self._stage_locks = {
            name: threads.gpu_lock if self._overlaps_tasks and not stage.own_stream else threading.Lock()
            for name, stage in config.stages.items()
        }

    def _load_stage(self, name: str, recorded_params: dict[str, Any]) -> tuple[Stage, dict[str, Any]]:
        """Return the stage, set up with `recorded_params`, and all the parameters that depend on the hardware."""
        if (key := (name, hash_json(recorded_params))) not in self._loaded_stages:
            stage = self._config.stages[name].model_copy(update=recorded_params)
            if isinstance(stage, NetworkStage) and self._gpu_memory_plan:
                stage = self._gpu_memory_plan.apply_to(stage)
            resolved_params = (stage.setup(self._config.device) or {}) | recorded_params
            self._loaded_stages[key] = self._loaded_stages[name, hash_json(resolved_params)] = stage, resolved_params
        return self._loaded_stages[key]

    def _call_stage(
        self, task: Task, call: StageCall, slices: dict[str, Any], state: State | None, result: TaskResult
    ) -> tuple[dict[str, SeriesSlice], State | None]:
        """Return the stage's outputs by edge, and its new state. Its resolved parameters are added to `result`."""
        if self._is_stopping:
            raise TaskCancelledError("the run was stopped")
        readouts = next(iter(call.outputs.values())).readouts
        with _add_error_context(
            f"stage {call.stage_name!r} failed on {task.recording_name}, read-outs {readouts[0]} to {readouts[-1]}"
        ):
            stage, resolved_params = self._load_stage(call.stage_name, call.resolved_params)
            inputs = {port: slices[edge].between(first, last) for port, (edge, first, last) in call.inputs.items()}
            inputs |= {port: inputs[port].crop(region) for port, region in call.input_crops.items()}
            declared = {get_port_name(edge): series for edge, series in call.outputs.items()}
            invoke_call = call.strided_call.invoke_stage if call.strided_call else invoke_stage
            invoke = partial(invoke_call, stage, inputs, declared, state, call.rate)
            if isinstance(stage, NetworkStage) and self._gpu_memory_plan:
                outputs, state = gpu_setup.retry_with_less_memory(stage, invoke)
                resolved_params = resolved_params | stage.get_gpu_choices()
            else:
                outputs, state = invoke()
        if resolved_params:
            result.resolved_params[call.stage_name] = resolved_params
        return {edge: outputs[get_port_name(edge)] for edge in call.outputs}, state


def _read_inputs(task: Task, dependency_outputs: Sequence[IntermediateOutputs]) -> dict[str, Any]:
    slices: dict[str, Any] = {
        edge: concatenate_slices([dependency_outputs[position][edge] for position in positions])
        for edge, positions in task.intermediate_inputs.items()
    }
    for edge, (array, items) in task.stored_inputs.items():
        series = replace(array.series, readouts=array.series.readouts[items.start : items.stop])
        slices[edge] = wrap_stored_array(array.read(items), series)
    if task.recording_input:
        slices[RECORDING_EDGE] = read_frames(*task.recording_input, task.recording_windows)
    return slices


def _select_stored_items(values: Any, write: ChunkWrite) -> np.ndarray:
    """Return the part of the computed `values` that `write` stores."""
    readouts = write.readouts
    values = values.between(readouts[0], readouts[-1])
    if isinstance(values, Frames | Windows):
        values = select_stride(values, readouts)
    return (values.crop(write.crop) if write.crop else values).stored()


@contextmanager
def _measure_seconds(result: TaskResult, name: str) -> Iterator[None]:
    start_time = time.perf_counter()
    yield
    result.seconds[name] = time.perf_counter() - start_time


@contextmanager
def _add_error_context(context: str) -> Iterator[None]:
    """Turn whatever a stage raises into a `SpikelineError` whose message starts with `context`."""
    try:
        yield
    except SpikelineError as error:
        raise StageError(f"{context}: {error}") from None
    except SystemExit as error:
        raise StageError(f"{context}: it called sys.exit({error.code!r})\n{format_user_traceback(error)}") from None
    except Exception as error:
        if gpu_memory.is_out_of_memory(error):
            raise ResourceError(f"{context}: {gpu_memory.describe_out_of_memory()}") from None
        raise StageError(f"{context}:\n{format_user_traceback(error)}") from error
