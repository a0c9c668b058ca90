"""The plan: its passes, its groups of stages, and its chunk size."""

import dataclasses

import pytest

from spikeline.pipeline.execution import recording_writer
from spikeline.pipeline.planning.recording_plan import BACKWARD, FORWARD
from tests.support.planning import plan_run
from tests.support.recordings import run_pipeline
from tests.support.toy_graphs import BIDIRECTIONAL_GRAPH, CHAIN_GRAPH, run_until_failure


def list_groups(pass_plan):
    return [group.stage_names for group in pass_plan.groups]


def test_each_change_of_direction_starts_a_pass_that_reads_the_previous_one(clip, out):
    (plan,) = plan_run(BIDIRECTIONAL_GRAPH, clip, out).recordings
    assert [(set(p.targets), p.direction) for p in plan.passes] == [
        ({"wide"}, FORWARD),
        ({"backward_chain"}, BACKWARD),
        ({"joined", "pairs"}, FORWARD),
    ]
    assert list_groups(plan.passes[1]) == [("backward_chain",)]
    assert {"wide", "backward_chain"} <= plan.passes[2].stored_edges
    assert not out.exists()


@pytest.mark.parametrize(
    ("worker_count", "expected"), [(1, [("tfp", "slow", "chain")]), (2, [("tfp", "slow"), ("chain",)])]
)
def test_stateless_stages_are_split_off_only_when_workers_are_idle(clip, out, worker_count, expected):
    (plan,) = plan_run(CHAIN_GRAPH, clip, out, worker_count).recordings
    assert list_groups(plan.passes[0]) == expected


def test_finished_outputs_are_read_instead_of_computed(clip, out):
    run_pipeline(CHAIN_GRAPH, clip, out, save="slow")
    (plan,) = plan_run(CHAIN_GRAPH, clip, out).recordings
    assert list_groups(plan.passes[0]) == [("chain",)]
    run_pipeline(CHAIN_GRAPH, clip, out)
    run_plan = plan_run(CHAIN_GRAPH, clip, out)
    assert (run_plan.recordings[0].passes, run_plan.pending_recordings) == ((), [])


def test_chunk_size_is_aligned_and_is_kept_on_resume(clip, out, monkeypatch):
    assert plan_run(CHAIN_GRAPH, clip, out, chunk=50).recordings[0].chunk_size == 60
    run_until_failure(monkeypatch, CHAIN_GRAPH, clip, out, chunk=40)
    assert plan_run(CHAIN_GRAPH, clip, out, chunk=500).recordings[0].chunk_size == 40


def test_recording_that_exceeds_the_memory_budget_is_an_error_of_the_plan(clip, out):
    run_plan = plan_run(CHAIN_GRAPH, clip, out, memory_bytes=10**6)
    assert run_plan.recordings == ()
    assert "the budget is 1 MB" in run_plan.errors["clip"]


def test_plan_is_frozen(clip, out):
    run_plan = plan_run(CHAIN_GRAPH, clip, out)
    for value, name in (
        (run_plan, "errors"),
        (run_plan.recordings[0], "passes"),
        (run_plan.recordings[0].status, "rate"),
    ):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(value, name, None)


def test_dry_run_prints_the_groups_that_execute(clip, out, monkeypatch):
    text, executed = run_pipeline(BIDIRECTIONAL_GRAPH, clip, out, dry_run=True).plan, []
    original = recording_writer.ChunkDependencies

    def record_pass(plan, pass_plan, segment):
        executed.extend(" + ".join(names) for names in list_groups(pass_plan))
        return original(plan, pass_plan, segment)

    monkeypatch.setattr(recording_writer, "ChunkDependencies", record_pass)
    run_pipeline(BIDIRECTIONAL_GRAPH, clip, out)
    printed = [line.removeprefix("  run ").partition(":")[0] for line in text.splitlines() if line.startswith("  run ")]
    assert printed == executed
    assert len(executed) > 3
