import numpy as np
import pytest

from spikeline.stages.tracking.moving_segments import MovingSegments, find_segments
from tests.stages.tracking.scenes import HEIGHT, WIDTH, Rectangle, render_flow, render_image

RECTANGLE = Rectangle(40 + 24j, 36 + 28j, 0.2 - 0.1j)
MIN_SPEED = MovingSegments().min_speed


def render_images(rectangles, *arguments, **options):
    images = np.stack([render_image(readout, rectangles, *arguments, **options) for readout in (0, -20, 20)])
    return (images + np.random.default_rng(0).normal(0, 0.002, images.shape)).astype(np.float32)


def check_segment(segment, rectangle, box_tolerance=2):
    np.testing.assert_allclose(segment.box, rectangle.compute_box(0), atol=box_tolerance)
    assert complex(*segment.velocity) == pytest.approx(rectangle.velocity, rel=0.02, abs=0.002)


@pytest.mark.parametrize("camera_velocity", [0, -0.1 + 0.05j])
@pytest.mark.parametrize("image_count", [2, 3])
def test_object_has_its_box_and_velocity(camera_velocity, image_count):
    images = render_images([RECTANGLE], camera_velocity)[:image_count]
    (segment,) = find_segments(render_flow(0, [RECTANGLE], camera_velocity), images, MIN_SPEED)
    check_segment(segment, RECTANGLE)
    assert segment.relative_speed == pytest.approx(abs(RECTANGLE.velocity - camera_velocity), rel=0.02)


def test_object_that_the_camera_follows_is_found():
    rectangle = RECTANGLE._replace(velocity=0)
    (segment,) = find_segments(render_flow(0, [rectangle], 0.2), render_images([rectangle], 0.2), MIN_SPEED)
    check_segment(segment, rectangle)


def test_adjacent_objects_are_separate_groups():
    rectangles = [RECTANGLE, Rectangle(76 + 30j, 24 + 24j, -0.15)]
    segments = find_segments(render_flow(0, rectangles), render_images(rectangles), MIN_SPEED)
    for segment, rectangle in zip(segments, rectangles, strict=True):
        check_segment(segment, rectangle)
    assert segments[0].group != segments[1].group


def test_object_that_covers_most_of_the_frame_is_not_the_background():
    rectangle = Rectangle(-20 + 14j, 124 + 90j, 0.2)
    (segment,) = find_segments(render_flow(0, [rectangle]), render_images([rectangle]), MIN_SPEED)
    np.testing.assert_allclose(segment.box, [0, 14, 104, HEIGHT], atol=2)


def test_object_is_found_if_its_flow_spreads_over_a_blank_background():
    flow = render_flow(0, [], RECTANGLE.velocity)
    (segment,) = find_segments(flow, render_images([RECTANGLE], is_blank=True), MIN_SPEED)
    check_segment(segment, RECTANGLE, box_tolerance=4)


def test_object_is_found_if_the_flow_misses_it():
    (segment,) = find_segments(render_flow(0, []), render_images([RECTANGLE]), MIN_SPEED)
    check_segment(segment, RECTANGLE, box_tolerance=4)


def test_flicker_does_not_change_the_velocity():
    images = render_images([RECTANGLE]) * np.float32([1, 0.8, 1.2])[:, None, None]
    (segment,) = find_segments(render_flow(0, [RECTANGLE]), images, MIN_SPEED)
    check_segment(segment, RECTANGLE)


@pytest.mark.parametrize("camera_velocity", [0, 0.1j])
def test_flow_that_the_images_contradict_gives_no_segment(camera_velocity):
    flow = render_flow(0, [RECTANGLE], camera_velocity)
    assert find_segments(flow, render_images([], camera_velocity), MIN_SPEED) == []


@pytest.mark.parametrize("shape", [(3, 3), (3, 41), (HEIGHT, WIDTH)])
@pytest.mark.parametrize("rate", [0, 1])
def test_uniform_images_give_no_segment(shape, rate):
    flow = np.random.default_rng(0).normal(0, 30, (*shape, 2))
    assert find_segments(flow, np.full((3, *shape), rate, np.float32), MIN_SPEED) == []
