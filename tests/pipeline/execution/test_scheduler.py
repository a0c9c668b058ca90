"""The scheduler, with workers that compute nothing and finish their tasks in a random order."""

import random
import threading
from concurrent.futures import Future
from dataclasses import replace

import pytest

from spikeline.core.events import NoticeEvent
from spikeline.errors import StageError, StoreError
from spikeline.pipeline.execution import scheduler, worker_pool
from spikeline.pipeline.execution.callback_queue import CallbackQueue, Job
from spikeline.pipeline.execution.dispatcher import Dispatcher
from spikeline.pipeline.execution.merge_router import MergeRouter
from spikeline.pipeline.execution.worker_pool import MAX_RETRIES, WorkerPool
from spikeline.pipeline.planning.placement import WorkerSpec
from spikeline.pipeline.planning.tasks import MAX_TASKS_PER_WORKER, StateOrigin, TaskResult, WorkerDiedError
from spikeline.pipeline.report import Report
from spikeline.storage.filesystem.location import Location
from spikeline.storage.filesystem.locks import LockedError
from spikeline.storage.store.locked_recording import LockedRecording
from spikeline.storage.store.output import read_record
from tests.support.growth import CONTEXT_GRAPH
from tests.support.planning import NODE, plan_run
from tests.support.recordings import write_dat
from tests.support.toy_graphs import CHAIN_GRAPH

pytestmark = pytest.mark.usefixtures("skip_fsync")

FINISHED = {"chain": 15}


class FakeCluster:
    """Each wait of the scheduler finishes one task. `get_error(task)` makes a task fail."""

    def __init__(self, seed, get_error):
        self.random, self.get_error = random.Random(seed), get_error
        self.pending, self.submissions, self.finished = [], [], set()
        self.on_close = lambda: None

    def start_worker(self, spec):
        return FakeClient(self, StoreError("no access") if spec.node.id == "isolated" else None)

    def finish_one_task(self):
        # A worker runs the tasks of one state in order, and others in any order.
        ready = [entry for index, entry in enumerate(self.pending) if not self.is_blocked(entry, self.pending[:index])]
        self.pending.remove(entry := self.random.choice(ready))
        _, task, future = entry
        if error := self.get_error(task):
            future.set_exception(error)
        else:
            self.finished.add(future)
            for spec in (call.state_spec for call in task.stage_calls):
                if spec and spec.output_boundary is not None:
                    spec.checkpoints.save(spec.output_boundary, {})
            future.set_result(TaskResult())

    @staticmethod
    def is_blocked(entry, earlier):
        return is_stateful(entry[1]) and any(other[0] is entry[0] and is_stateful(other[1]) for other in earlier)


class FakeClient:
    def __init__(self, cluster, startup_error):
        self.cluster, self.startup_future = cluster, Future()
        self.startup_future.set_exception(startup_error) if startup_error else self.startup_future.set_result({})

    def submit(self, task, intermediate_inputs):
        assert self.cluster.finished.issuperset(intermediate_inputs)
        assert sum(client is self for client, *_ in self.cluster.pending) < MAX_TASKS_PER_WORKER
        self.cluster.pending.append((self, task, future := Future()))
        self.cluster.submissions.append((self, task))
        return future, future

    def close(self):
        self.cluster.on_close()


def is_stateful(task):
    return task.stage_calls[-1].state_spec is not None


def get_first_readout(task):
    return next(iter(task.stage_calls[-1].outputs.values())).readouts[0]


@pytest.fixture
def schedule(tmp_path, out, spikes, monkeypatch):
    """Jobs run in the scheduler's thread unless `uses_threads`, so that a seed determines the order of events."""
    monkeypatch.setattr(scheduler, "MAX_COMMITS_PER_SECOND", 10**9)
    monkeypatch.setattr(worker_pool, "NODE_POLL_SECONDS", 0)
    run_callbacks = CallbackQueue.run_callbacks

    def run_scheduler(
        names="a",
        worker_count=1,
        seed=0,
        get_error=lambda task: None,
        on_close=None,
        uses_threads=False,
        listener=id,
        new_node_id=None,
        graph=CHAIN_GRAPH,
    ):
        def find_new_workers(specs):
            has_joined = new_node_id and len(cluster.finished) >= 4 and not new_specs
            new_specs.extend([replace(specs[0], node=replace(NODE, id=new_node_id))] if has_joined else [])
            return new_specs if has_joined else []

        def finish_task_and_run_callbacks(queue, timeout):
            if run_callbacks(queue, 0):
                return True
            assert cluster.pending or uses_threads, "the scheduler waits with no task in flight"
            if cluster.pending:
                cluster.finish_one_task()
            return run_callbacks(queue, timeout)

        new_specs = []
        clips = [write_dat(tmp_path / f"{name}.dat", spikes) for name in names]
        plan = plan_run(graph, clips, out, worker_count, chunk=20)
        cluster, report = FakeCluster(seed, get_error), Report(str(out))
        if on_close:
            cluster.on_close = lambda: on_close(plan.request.store)
        monkeypatch.setattr(CallbackQueue, "run_callbacks", finish_task_and_run_callbacks)
        if not uses_threads:
            monkeypatch.setattr(Job, "start_thread", Job.run)
        plan.request.store.create()
        pool = WorkerPool(plan.placement.workers, cluster.start_worker, listener, find_new_workers)
        scheduler.Scheduler(plan, pool, report, listener).run()
        return cluster, pool, report

    return run_scheduler


@pytest.mark.parametrize("seed", range(4))
def test_stateful_tasks_stay_in_order_on_one_worker_and_stateless_tasks_spread(schedule, seed):
    cluster, _, report = schedule(worker_count=3, seed=seed)
    stateful = [(client, task) for client, task in cluster.submissions if is_stateful(task)]
    assert [get_first_readout(task) for _, task in stateful] == list(range(20, 301, 20))
    assert len({client for client, _ in stateful}) == 1
    assert len({client for client, task in cluster.submissions if not is_stateful(task)}) == 3
    assert report.written == {"a": FINISHED}


def test_states_of_different_recordings_go_to_different_workers(schedule):
    cluster, _, report = schedule("abc", worker_count=3)
    assignments = {(task.recording_name, client) for client, task in cluster.submissions}
    assert len(assignments) == len({client for _, client in assignments}) == 3
    assert report.written == dict.fromkeys("abc", FINISHED)


def test_all_states_of_a_recording_share_a_worker_if_every_worker_has_a_recording(schedule):
    cluster, _, _ = schedule("abc", worker_count=3, graph=CONTEXT_GRAPH)
    assignments = {(task.recording_name, client) for client, task in cluster.submissions if is_stateful(task)}
    assert len(assignments) == len({client for _, client in assignments}) == 3


def test_dead_worker_is_replaced_and_committed_items_are_not_written_again(schedule):
    errors = [WorkerDiedError("a worker died")]
    cluster, pool, report = schedule(get_error=lambda task: get_first_readout(task) == 200 and errors and errors.pop())
    first_client = cluster.submissions[0][0]
    rewritten = [
        task.writes["chain"].items for client, task in cluster.submissions if client is not first_client and task.writes
    ]
    assert rewritten[0] == range(9, 10)
    assert (pool.replaced_worker_count, report.written) == (1, {"a": FINISHED})


def test_recording_fails_after_the_retry_limit_and_others_finish(schedule):
    _, pool, report = schedule("ab", get_error=lambda task: task.recording_name == "a" and WorkerDiedError("it died"))
    assert report.failed["a"].startswith(f"it died, {MAX_RETRIES + 1} times without progress")
    assert report.written == {"b": FINISHED}
    assert pool.replaced_worker_count >= MAX_RETRIES + 1


def test_stage_error_is_not_retried(schedule):
    cluster, pool, report = schedule("ab", get_error=lambda task: task.recording_name == "a" and StageError("wrong"))
    assert (report.failed, report.written, pool.replaced_worker_count) == ({"a": "wrong"}, {"b": FINISHED}, 0)
    assert sum(task.recording_name == "a" for _, task in cluster.submissions) <= MAX_TASKS_PER_WORKER


def test_tasks_run_during_a_commit_and_share_the_next_one(schedule, monkeypatch):
    is_last_task_done, commit_sizes, commit = threading.Event(), [], LockedRecording.commit

    def commit_after_last_task(recording, commits):
        assert is_last_task_done.wait(60)
        commit_sizes.append(len(commits[0].items))
        commit(recording, commits)

    def detect_last_task(task):
        if get_first_readout(task) == 300:
            is_last_task_done.set()

    monkeypatch.setattr(LockedRecording, "commit", commit_after_last_task)
    assert schedule(get_error=detect_last_task, uses_threads=True)[2].written == {"a": FINISHED}
    assert commit_sizes == [1, 14]


def test_a_recording_that_waits_for_its_lock_delays_no_other(schedule, out, monkeypatch):
    is_b_done, lock_recording, listener_threads = threading.Event(), LockedRecording.__init__, {}

    def lock_after_b(recording, store, name, notify, *arguments):
        if name == "a":
            notify("leased")
            assert is_b_done.wait(60)
        lock_recording(recording, store, name, notify, *arguments)

    def observe_event(event):
        listener_threads[type(event).__name__] = threading.current_thread()
        if (record := read_record(Location.from_path(out / "b/chain"))) and record.is_finished:
            is_b_done.set()

    monkeypatch.setattr(LockedRecording, "__init__", lock_after_b)
    report = schedule("ab", worker_count=2, uses_threads=True, listener=observe_event)[2]
    assert report.written == dict.fromkeys("ab", FINISHED)
    assert listener_threads == dict.fromkeys(["NoticeEvent", "ProgressEvent"], threading.current_thread())


def test_an_interrupted_run_commits_its_finished_tasks(schedule, out, monkeypatch):
    def interrupt(task):
        if get_first_readout(task) == 200:
            raise KeyboardInterrupt

    monkeypatch.setattr(scheduler, "MAX_COMMITS_PER_SECOND", 0.001)
    with pytest.raises(KeyboardInterrupt):
        schedule(get_error=interrupt, uses_threads=True)
    assert read_record(Location.from_path(out / "a/chain")).committed_items.ranges == (range(9),)


def test_a_state_moves_to_a_new_worker_at_its_checkpoint(schedule, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_OPENING_RECORDINGS", 2)
    monkeypatch.setattr(Dispatcher, "count_available_workers", lambda _: 2)  # so that both recordings open at once
    cluster, pool, report = schedule("ab", new_node_id="new")
    moved = [task for client, task in cluster.submissions if client is pool.workers[1].client]
    assert moved[0].stage_calls[-1].state_spec.origin in (StateOrigin.CHECKPOINT, StateOrigin.EMPTY)
    assert len(moved) > 5
    assert (len(cluster.submissions), report.written) == (30, dict.fromkeys("ab", FINISHED))


def test_a_new_worker_runs_the_stateless_stages_of_a_single_recording(schedule):
    cluster, pool, report = schedule(new_node_id="new")
    assert {client for client, _ in cluster.submissions} == {worker.client for worker in pool.workers}
    stateful = [task for _, task in cluster.submissions if is_stateful(task)]
    assert [get_first_readout(task) for task in stateful] == list(range(20, 301, 20))
    assert (len(pool.workers), report.written) == (2, {"a": FINISHED})


def test_a_new_worker_that_cannot_start_is_left_out(schedule):
    events = []
    _, pool, report = schedule(new_node_id="isolated", listener=events.append)
    assert NoticeEvent("no access; not using it") in events
    assert (len(pool.workers), report.written) == (1, {"a": FINISHED})


def test_merges_avoid_dead_workers_and_end_with_the_pool():
    def fail_merge(merge):
        (future := Future()).set_exception(WorkerDiedError("a worker died"))
        return future

    cluster, merged = FakeCluster(0, None), []
    pool = WorkerPool([WorkerSpec("", NODE, 0, 1)] * 2, cluster.start_worker, id)
    pool.start()
    for worker in pool.workers:
        worker.client.submit_merge = fail_merge
    router = MergeRouter(pool)
    errors = [type(router.submit_merge(lambda: merged.append(True)).exception()) for _ in range(3)]
    assert (errors, merged) == ([WorkerDiedError, WorkerDiedError, type(None)], [True])
    pool.close()
    assert "stopped" in str(router.submit_merge(pytest.fail).exception())


def test_workers_are_closed_before_the_lock_is_released(schedule):
    checked_stores = []

    def interrupt(task):
        raise KeyboardInterrupt

    def check_locked(store):
        with pytest.raises(LockedError):
            store.acquire_lock("a", print)
        checked_stores.append(store)

    with pytest.raises(KeyboardInterrupt):
        schedule(get_error=interrupt, on_close=check_locked)
    checked_stores[0].acquire_lock("a", print).release()
