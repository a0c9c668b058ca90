"""A run's workers: starting them, adding those of new nodes, and replacing those that die."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import Any, Protocol

from spikeline.core.events import Listener, NoticeEvent
from spikeline.core.units import format_count
from spikeline.errors import ResourceError, SpikelineError
from spikeline.pipeline.planning.placement import WorkerSpec
from spikeline.pipeline.planning.tasks import Task, TaskResult, WorkerDiedError
from spikeline.stages.runtime.gpu_devices import UnusableGpuError

MAX_RETRIES = 3  # in a row, without progress in between
STARTUP_TIMEOUT_SECONDS = 600  # for a pool that has no worker at all
STRAGGLER_TIMEOUT_SECONDS = 20  # for the remaining workers, once every pool has one
NODE_POLL_SECONDS = 5  # between checks for nodes that have joined the cluster
STATUS_INTERVAL_SECONDS = 30  # between the messages that say what a long wait is for


class WorkerClient(Protocol):
    """The driver's connection to one worker. `startup_future` gives the worker's description once it is ready."""

    startup_future: Future[dict[str, Any]]

    def submit(self, task: Task, intermediate_inputs: Sequence[Any]) -> tuple[Future[TaskResult], Any]:
        """Start `task`, given the references that its dependencies returned here.

        Returns:
            The future of its result, and a reference to its intermediate outputs.
        """

    def submit_merge(self, merge: Callable[[], None]) -> Future[None]:
        """Start `merge`, which writes to the store, beside the tasks. Any thread may call this."""

    def close(self) -> None:
        """Stop the worker. It writes nothing after this returns."""


@dataclass(eq=False)
class WorkerHandle:
    """One worker's process, from its start to its death.

    Attributes:
        spec: Its pool and resources.
        client: The connection to it.
        startup_failure_count: How many predecessors in a row died while starting.
        is_optional: Whether it was added during the run, which continues if it cannot start.
        start_time: When it was requested, by `time.monotonic`.
        description: Its host, device and threads; None until it is ready.
        is_dead: Whether it was replaced.
    """

    spec: WorkerSpec
    client: WorkerClient
    startup_failure_count: int = 0
    is_optional: bool = False
    start_time: float = field(default_factory=time.monotonic)
    description: dict[str, Any] | None = None
    is_dead: bool = False

    @property
    def is_ready(self) -> bool:
        return self.description is not None


class WorkerPool:
    """The workers of all pools.

    Attributes:
        workers: One handle for each spec, apart from those that could not start and are not needed.
        replaced_worker_count: How many workers have died.
        is_closed: Whether the workers were stopped.
    """

    def __init__(
        self,
        specs: Iterable[WorkerSpec],
        start_worker: Callable[[WorkerSpec], WorkerClient],
        listener: Listener,
        find_new_workers: Callable[[Sequence[WorkerSpec]], list[WorkerSpec]] = lambda specs: [],
    ) -> None:
        """`find_new_workers` takes the specs of the present workers, and returns those to add for new nodes."""
        self._specs, self._start_worker, self._listener = tuple(specs), start_worker, listener
        self._find_new_workers, self._node_poll_time = find_new_workers, time.monotonic()
        self._reported_notices: set[str] = set()
        self.workers: list[WorkerHandle] = []
        self.replaced_worker_count = 0
        self.is_closed = False

    @property
    def startup_futures(self) -> list[Future[Any]]:
        return [worker.client.startup_future for worker in self.workers if not worker.is_ready]

    def start(self) -> None:
        """Return once the workers have checked their paths and weights, so that a failure here changes no output."""
        for spec in self._specs:
            self.workers.append(WorkerHandle(spec, self._start_worker(spec)))
        deadline = None
        while futures := self.startup_futures:
            if not self._find_empty_pools():
                deadline = deadline or time.monotonic() + STRAGGLER_TIMEOUT_SECONDS
                if time.monotonic() > deadline:
                    self._listener(NoticeEvent(f"going on without {len(futures)} workers that have not started yet"))
                    return
            if not wait(futures, 1 if deadline else STATUS_INTERVAL_SECONDS, FIRST_COMPLETED).done and not deadline:
                self._listener(NoticeEvent(f"waiting for {len(futures)} workers to be placed and to load their stages"))
            self.poll_startup()

    def poll_startup(self) -> bool:
        """Take note of the workers that have started or failed to, and return whether any has become ready."""
        starting = [worker for worker in self.workers if not worker.is_ready]
        for worker in starting:
            if worker.client.startup_future.done():
                self._finish_startup(worker)
            elif (
                time.monotonic() > worker.start_time + STARTUP_TIMEOUT_SECONDS
                and worker.spec.pool_name in self._find_empty_pools()
            ):
                raise ResourceError(
                    f"no worker started in {STARTUP_TIMEOUT_SECONDS} s; the cluster has no room for one"
                )
        return any(worker.is_ready for worker in starting)

    def poll_nodes(self) -> None:
        """Start workers on the nodes that have joined the cluster. This checks once in `NODE_POLL_SECONDS`."""
        if time.monotonic() >= self._node_poll_time + NODE_POLL_SECONDS:
            self._node_poll_time = time.monotonic()
            if specs := self._find_new_workers([worker.spec for worker in self.workers]):
                self._listener(
                    NoticeEvent(f"the cluster has grown; starting {format_count(len(specs), 'more worker')}")
                )
                for spec in specs:
                    self.workers.append(WorkerHandle(spec, self._start_worker(spec), is_optional=True))

    def replace_worker(self, worker: WorkerHandle, startup_failure_count: int = 0) -> None:
        """Start a new worker with the spec of the dead `worker`, unless that was done already."""
        if not worker.is_dead:
            worker.is_dead = True
            worker.client.close()  # fails its other tasks too, in case it only seemed dead
            replacement = WorkerHandle(
                worker.spec, self._start_worker(worker.spec), startup_failure_count, worker.is_optional
            )
            self.workers[self.workers.index(worker)] = replacement
            self.replaced_worker_count += 1

    def get_ready_workers(self, pool_name: str) -> list[WorkerHandle]:
        return [worker for worker in self.workers if worker.spec.pool_name == pool_name and worker.is_ready]

    def close(self) -> None:
        if not self.is_closed:
            for worker in self.workers:
                worker.client.close()
            self.is_closed = True

    def _finish_startup(self, worker: WorkerHandle) -> None:
        try:
            worker.description = worker.client.startup_future.result()
        except SpikelineError as error:
            has_died = isinstance(error, WorkerDiedError)
            if has_died and worker.startup_failure_count < MAX_RETRIES:
                self.replace_worker(worker, worker.startup_failure_count + 1)
                return
            cause = ResourceError(f"{error} while starting, {MAX_RETRIES + 1} times in a row") if has_died else error
            is_alone = sum(other.spec.pool_name == worker.spec.pool_name for other in self.workers) == 1
            if is_alone or not (worker.is_optional or isinstance(error, UnusableGpuError)):
                raise cause from cause.__cause__
            worker.client.close()
            self.workers.remove(worker)
            self._report_once(f"{cause}; not using it")
        else:
            if notice := worker.description.get("notice"):
                self._report_once(notice)

    def _report_once(self, notice: str) -> None:
        if notice not in self._reported_notices:
            self._reported_notices.add(notice)
            self._listener(NoticeEvent(notice))

    def _find_empty_pools(self) -> set[str]:
        ready_pools = {worker.spec.pool_name for worker in self.workers if worker.is_ready}
        return {spec.pool_name for spec in self._specs} - ready_pools
