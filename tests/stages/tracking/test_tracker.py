from dataclasses import replace

import numpy as np
import pytest

from spikeline.core.tracks import MAX_TRACKS
from spikeline.stages.invocation import serialize_state
from spikeline.stages.tracking.boxes import compute_area, intersect_boxes
from spikeline.stages.tracking.segment import Segment
from spikeline.stages.tracking.tracker import Tracker
from tests.stages.tracking.scenes import Rectangle

WIDTH, HEIGHT, MAX_OCCLUSION = 400, 250, 400
LEFT, RIGHT = Rectangle(20 + 100j, 40 + 30j, 0.25), Rectangle(300 + 96j, 50 + 40j, -0.25)


def make_segments(rectangles, readout, visible_box=(0, 0, WIDTH, HEIGHT)):
    segments = []
    for group, rectangle in enumerate(rectangles):
        box, velocity = intersect_boxes(rectangle.compute_box(readout), np.array(visible_box)), rectangle.velocity
        if area := compute_area(box):
            segments.append(Segment(box, np.array([velocity.real, velocity.imag]), abs(velocity), area, 0.9, 1, group))
    return segments


def run_tracker(get_segments, readouts, restarts=False):
    """Return the rows by read-out. With `restarts`, each image has a new tracker that starts from a checkpoint."""
    tracker, tracks, state = Tracker({}, (HEIGHT, WIDTH), MAX_OCCLUSION), {}, {}
    for readout in readouts:
        tracks[readout] = tracker.update_tracks(readout, get_segments(readout))
        if restarts:
            tracker.save_state(state)
            tracker = Tracker(serialize_state(state), (HEIGHT, WIDTH), MAX_OCCLUSION)
    return tracks


def get_boxes(rows):
    return np.hstack([rows[:, 1:3], rows[:, 1:3] + rows[:, 3:5]])


def make_crossing_segments(readout):
    """`RIGHT` passes in front of `LEFT`."""
    left, _, right, _ = RIGHT.compute_box(readout)
    parts = [make_segments([LEFT], readout, box) for box in ((0, 0, left, HEIGHT), (right, 0, WIDTH, HEIGHT))]
    return make_segments([RIGHT], readout) + [replace(segment, group=1) for part in parts for segment in part]


@pytest.mark.parametrize("stride", [5, 20, 190])
def test_crossing_objects_keep_their_identities_and_whole_boxes(stride):
    tracks = run_tracker(make_crossing_segments, range(0, 1000, stride))
    for readout, rows in tracks.items():
        assert rows[:, 0].tolist() == [1, 2]
        np.testing.assert_allclose(get_boxes(rows), [RIGHT.compute_box(readout), LEFT.compute_box(readout)], atol=1)
        np.testing.assert_allclose(rows[:, 5:7], get_boxes(rows).reshape(2, 2, 2).mean(1))
        np.testing.assert_allclose(rows[:, 7:9], [[-0.25, 0], [0.25, 0]])
        assert (rows[1, 10] < 0.5) == (len(make_crossing_segments(readout)) == 1)


def test_restart_from_a_checkpoint_gives_the_same_bits():
    def add_noise(readout):
        rng = np.random.default_rng(readout)
        return [
            replace(part, box=part.box + rng.normal(0, 1, 4), velocity=part.velocity + rng.normal(0, 0.01, 2))
            for part in make_crossing_segments(readout) * (readout > 40)
        ]

    expected, actual = (run_tracker(add_noise, range(0, 1000, 10), restarts) for restarts in (False, True))
    assert len(expected[990]) == 2
    assert [rows.tobytes() for rows in actual.values()] == [rows.tobytes() for rows in expected.values()]


@pytest.mark.parametrize(("hidden_time", "expected_id"), [(MAX_OCCLUSION, 1), (MAX_OCCLUSION + 20, 2)])
def test_identity_survives_up_to_max_occlusion(hidden_time, expected_id):
    tracks = run_tracker(lambda n: [] if 300 < n <= 300 + hidden_time else make_segments([LEFT], n), range(0, 900, 20))
    assert tracks[880][:, 0].tolist() == [expected_id]


def test_box_is_clipped_while_the_object_enters_and_leaves():
    rectangle = Rectangle(-50 + 100j, 60 + 30j, 0.5)
    for readout, rows in run_tracker(lambda n: make_segments([rectangle], n), range(0, 1000, 20)).items():
        expected = [segment.box for segment in make_segments([rectangle], readout)]
        np.testing.assert_allclose(get_boxes(rows), np.reshape(expected, (-1, 4)), atol=1)
        assert set(rows[:, 0]) <= {1}


def test_parts_with_other_velocities_are_not_objects():
    def make_car(readout):
        (body,) = make_segments([LEFT], readout)
        reflection = replace(body, box=body.box - [0, 10, 20, 20], velocity=body.velocity / 2, evidence=400)
        wheel = replace(body, box=body.box + np.array([0, 15, -25, 0]), velocity=2 * body.velocity, group=1)
        return [body, reflection, wheel]

    for readout, rows in run_tracker(make_car, range(0, 300, 20)).items():
        np.testing.assert_allclose(get_boxes(rows), [LEFT.compute_box(readout) - [0, 10, 0, 0]])


def test_slow_object_is_reported_only_after_it_has_traveled():
    tracks = run_tracker(lambda n: make_segments([LEFT._replace(velocity=0.02)], n), range(0, 160, 20))
    assert [len(rows) for rows in tracks.values()] == [0] * 7 + [1]


def test_row_count_is_limited():
    rectangles = [Rectangle(complex(x, y), 20 + 20j, 0.1) for x in range(0, 400, 40) for y in range(0, 200, 40)]
    tracks = run_tracker(lambda n: make_segments(rectangles, n), [0, 20])
    assert tracks[20][:, 0].tolist() == list(range(1, MAX_TRACKS + 1))
