"""Workers as Ray actors. Ray never retries or restarts them, since that reorders calls and resets state silently."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from spikeline.errors import SpikelineError, StageError
from spikeline.pipeline.execution.worker import IntermediateOutputs, Worker
from spikeline.pipeline.executors.base import CLOSE_TIMEOUT_SECONDS
from spikeline.pipeline.planning.placement import WorkerSpec
from spikeline.pipeline.planning.tasks import (
    MAX_MERGES_PER_WORKER,
    MAX_TASKS_PER_WORKER,
    RetryableError,
    Task,
    TaskResult,
    WorkerConfig,
    WorkerDiedError,
)
from spikeline.stages.plugins.source_hash import find_user_modules
from spikeline.stages.runtime import threads

MERGE_GROUP = "merge"  # has its own threads, so that merges that wait never hold up a task


class WorkerActor:
    """Runs a `Worker` in a Ray actor."""

    def start(self, config: bytes, thread_count: int) -> dict[str, Any]:
        threads.set_library_thread_count(thread_count)  # before unpickling imports the stages' modules
        self._worker = Worker(cloudpickle.loads(config))  # sent by this run's driver
        return self._worker.start()

    def run(
        self, task: Task, intermediate_inputs: list[ray.ObjectRef[IntermediateOutputs]]
    ) -> tuple[TaskResult, IntermediateOutputs]:
        # The references come inside a list. As arguments, a lost one would make Ray skip this call, and the
        # recording's next task would wait for its state forever.
        def fetch_inputs() -> list[IntermediateOutputs]:
            try:
                return ray.get(intermediate_inputs) if intermediate_inputs else []
            except RayError as error:
                raise RetryableError(f"a chunk was lost with its node ({type(error).__name__})") from None

        return self._worker.run(task, fetch_inputs)

    def run_merge(self, merge: Callable[[], None]) -> None:
        self._worker.run_merge(merge)

    def stop(self) -> None:
        self._worker.stop()


class RayWorkerClient:
    """A `WorkerClient` whose worker is a Ray actor."""

    def __init__(self, spec: WorkerSpec, config: WorkerConfig) -> None:
        # One thread more than there are tasks, for `stop`.
        options: dict[str, Any] = {
            "num_gpus": spec.gpu_fraction,
            "max_concurrency": MAX_TASKS_PER_WORKER + 1,
            "max_restarts": 0,
        }
        if not spec.gpu_fraction and spec.node.id != "local":
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(spec.node.id, soft=True)
        # No cores are reserved: an actor that asks for a core that another holds waits forever.
        class_options: dict[str, Any] = {"concurrency_groups": {MERGE_GROUP: MAX_MERGES_PER_WORKER}}
        remote: Any = ray.remote(**class_options)(WorkerActor)
        self._actor = remote.options(num_cpus=0, **options).remote()
        self.startup_future: Future[dict[str, Any]] = _wrap_reference(
            self._actor.start.remote(_serialize_config(config), spec.thread_count)
        )
        self._futures: set[Future[Any]] = set()  # of the calls that may still write

    def submit(self, task: Task, intermediate_inputs: Sequence[Any]) -> tuple[Future[TaskResult], Any]:
        result_reference, outputs_reference = self._actor.run.options(num_returns=2).remote(
            task, list(intermediate_inputs)
        )
        return self._track_call(result_reference), outputs_reference

    def submit_merge(self, merge: Callable[[], None]) -> Future[None]:
        return self._track_call(self._actor.run_merge.options(concurrency_group=MERGE_GROUP).remote(merge))

    def close(self) -> None:
        # `ray.kill` returns before the actor is dead, so a busy one is first told to write no more. One that cannot
        # answer, because a stage holds the GIL, is known to be dead when its calls fail.
        is_stopped = not self._futures or bool(ray.wait([self._actor.stop.remote()], timeout=CLOSE_TIMEOUT_SECONDS)[0])
        ray.kill(self._actor)
        if not is_stopped:
            wait(self._futures.copy(), CLOSE_TIMEOUT_SECONDS)

    def _track_call(self, reference: ray.ObjectRef[Any]) -> Future[Any]:
        self._futures.add(future := _wrap_reference(reference))
        future.add_done_callback(self._futures.discard)
        return future


def _serialize_config(config: WorkerConfig) -> bytes:
    """Pickle `config`. Modules that are not installed are pickled by value, so that every node has them."""
    modules = {module for stage in config.stages.values() for module in find_user_modules(type(stage))}
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(config)
    except Exception as error:
        raise StageError(f"a stage's code cannot be sent to Ray's workers: {error}") from error
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _wrap_reference(reference: ray.ObjectRef[Any]) -> Future[Any]:
    """Return a future of `reference` that raises spikeline's errors instead of Ray's."""
    result: Future[Any] = Future()

    def copy_outcome(finished: Future[Any]) -> None:
        error = finished.exception()
        if error is None:
            result.set_result(finished.result())
        elif isinstance(error, RayTaskError) and isinstance(error.cause, SpikelineError):
            result.set_exception(error.cause)
        elif isinstance(error, RayTaskError):
            result.set_exception(SpikelineError(f"a worker failed: {type(error.cause).__name__}: {error.cause}"))
        else:
            result.set_exception(WorkerDiedError(f"a worker died ({type(error).__name__})"))

    reference.future().add_done_callback(copy_outcome)
    return result
