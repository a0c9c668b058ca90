"""The chunks that a pass computes, and the tasks that it makes of them."""

from dataclasses import replace

import pytest

from spikeline.core.range_set import RangeSet
from spikeline.pipeline.planning.chunk_dependencies import ChunkDependencies
from spikeline.pipeline.planning.task_generator import TaskGenerator
from spikeline.pipeline.planning.tasks import StateOrigin
from spikeline.storage.filesystem.location import Location
from spikeline.storage.store.commit_record import CommitRecord
from spikeline.storage.store.output import Output
from tests.support.planning import plan_run
from tests.support.toy_stages import build_graph

# 15 images, in five chunks of three. `wide` reads three images before each of its own, and two after.
CHUNK_SIZE = 60


def generate_tasks(clip, out, *, backward=False, committed=(), checkpoints=()):
    stages = {"chain": ("Chain", "tfp", {"backward": backward}), "wide": ("take_neighbor_maxima", "chain")}
    (plan,) = plan_run(build_graph(["wide"], **stages), clip, out, chunk=CHUNK_SIZE).recordings
    record = CommitRecord(plan.status.series["wide"], None, 3, "", {}, "", {}, CHUNK_SIZE, "cpu")
    output = Output(Location.from_path(out), replace(record, committed_items=RangeSet.from_ranges(committed)))
    dependencies = ChunkDependencies(plan, plan.passes[0], plan.status.segments[0])
    generator = TaskGenerator(dependencies, {"wide": output}, {"chain": None}, {"chain": set(checkpoints)}, {})
    return list(generator.iter_tasks())


def list_states(tasks):
    specs = (call.state_spec for scheduled in tasks for call in scheduled.task.stage_calls if call.state_spec)
    return [(spec.input_boundary // CHUNK_SIZE, spec.origin) for spec in specs]


def list_written_items(tasks):
    return [scheduled.task.writes["wide"].items for scheduled in tasks if scheduled.task.writes]


@pytest.mark.parametrize("backward", [False, True])
def test_every_item_is_written_once_and_tasks_follow_their_dependencies(clip, out, backward):
    tasks = generate_tasks(clip, out, backward=backward)
    assert list_written_items(tasks) == [range(start, start + 3) for start in range(0, 15, 3)][:: -1 if backward else 1]
    for index, scheduled in enumerate(tasks):
        assert all(dependency in tasks[:index] for dependency in scheduled.dependencies)
    assert [len(scheduled.dependencies) for scheduled in tasks if scheduled.task.writes] == [2, 3, 3, 3, 2]
    first, *rest = list_states(tasks)
    assert first == (5 if backward else 0, StateOrigin.EMPTY)
    assert {origin for _, origin in rest} == {StateOrigin.PREVIOUS_TASK}


@pytest.mark.parametrize(
    ("checkpoints", "expected_first_state"),
    [((), (0, StateOrigin.EMPTY)), ((1, 2), (2, StateOrigin.CHECKPOINT)), ((1, 3), (1, StateOrigin.CHECKPOINT))],
)
def test_resume_starts_at_the_last_checkpoint_before_the_needed_context(clip, out, checkpoints, expected_first_state):
    tasks = generate_tasks(clip, out, committed=[range(9)], checkpoints=checkpoints)
    assert list_written_items(tasks) == [range(9, 12), range(12, 15)]
    assert list_states(tasks)[0] == expected_first_state


def test_repair_computes_the_state_only_as_far_as_the_missing_chunk_reads(clip, out):
    tasks = generate_tasks(clip, out, committed=[range(3), range(6, 15)])
    assert list_written_items(tasks) == [range(3, 6)]
    assert [boundary for boundary, _ in list_states(tasks)] == [0, 1, 2]
