import numpy as np
import pytest
from scipy.ndimage import gaussian_filter, shift

import spikeline
from spikeline.errors import SpikelineError
from spikeline.stages.optical_flow.refinement import refine_flow
from tests.support.network_stages import make_moving_scene

SHAPE = (96, 128)


def render_texture(seed, displacement):
    """Return a periodic texture with detail at several scales, moved by `displacement`, (x, y)."""
    noise = np.random.default_rng(seed).standard_normal((256, 256))
    texture = sum(gaussian_filter(noise, sigma, mode="wrap") * sigma for sigma in (1.5, 4, 10))
    return shift(0.3 + 0.1 * np.tanh(texture), displacement[::-1], mode="grid-wrap")[: SHAPE[0], : SHAPE[1]]


def compute_errors(flow, expected):
    return np.linalg.norm(flow - expected, axis=-1)


@pytest.mark.parametrize("has_next_image", [False, True])
@pytest.mark.parametrize("flow", [(0.4, -0.7), (-9.3, 2.2), (16.5, 10)])
def test_translation_is_found_from_half_of_its_speed(flow, has_next_image):
    images = [render_texture(0, age * np.array(flow)) for age in (0, 1, -1)]
    actual = refine_flow(np.full((*SHAPE, 2), flow) / 2, *images[: 2 + has_next_image])
    assert compute_errors(actual, flow).mean() < 0.1


def test_flow_is_that_to_the_previous_image_when_the_velocity_changes():
    images = [render_texture(0, np.array(displacement)) for displacement in ((0, 0), (4, 1), (-2.5, 0))]
    assert (
        compute_errors(refine_flow(np.zeros((*SHAPE, 2)), *images), (4, 1)).mean() < 0.25
    )  # 0.9 at a constant velocity


def test_flicker_does_not_affect_the_flow():
    images = [gain * render_texture(0, age * np.array((3, 1))) for age, gain in ((0, 1), (1, 0.85), (-1, 1.1))]
    assert compute_errors(refine_flow(np.zeros((*SHAPE, 2)), *images), (3, 1)).mean() < 0.1


def test_flow_ends_at_the_outline_of_an_object_including_occluded_pixels():
    y, x = np.indices(SHAPE)
    velocity = np.array((7, -2))
    masks = [np.hypot(x - 64 - age * velocity[0], y - 48 - age * velocity[1]) < 28 for age in (0, 1, -1)]
    images = [
        np.where(mask, 0.15 + render_texture(1, age * velocity), render_texture(0, np.zeros(2)))
        for age, mask in zip((0, 1, -1), masks, strict=True)
    ]
    expected = masks[0][..., None] * velocity
    blurred_flow = gaussian_filter(1.1 * expected, (8, 8, 0))
    errors = compute_errors(refine_flow(blurred_flow, *images), expected)
    assert (compute_errors(blurred_flow, expected) > 1).mean() > 0.2
    assert (errors > 1).mean() < 0.02


@pytest.mark.parametrize("rate", [0, 0.5])
@pytest.mark.parametrize("shape", [(1, 1), (1, 40), (3, 2), (25, 51)])
def test_uniform_images_of_any_size_have_zero_flow(shape, rate):
    image = np.full(shape, rate)
    np.testing.assert_allclose(
        refine_flow(np.zeros((*shape, 2)), image, image, image), np.zeros((*shape, 2)), atol=1e-6
    )


def test_flow_that_leaves_the_frame_everywhere_gives_a_finite_result():
    image = render_texture(0, np.zeros(2))
    assert np.isfinite(refine_flow(np.full((*SHAPE, 2), 60000.0), image, image, image)).all()


@pytest.mark.parametrize(
    ("flow", "image", "message"),
    [
        (np.zeros((2, 8, 8)), np.zeros((8, 8)), r"flow has shape \(2, 8, 8\)"),
        (np.full((8, 8, 2), np.nan), np.zeros((8, 8)), "NaN or infinity"),
        (np.zeros((8, 8, 2)), np.full((8, 8), np.inf), "NaN or infinity"),
    ],
)
def test_invalid_arrays_are_rejected(flow, image, message):
    with pytest.raises(ValueError, match=message):
        refine_flow(flow, image, image)


def build_graph(backward=False, image_count=None):
    stages = {
        "image": {"type": "tfp", "inputs": {"spikes": "spikes"}},
        "flow": {"params": {"backward": backward}},
        "refined": {
            "type": "refine_flow",
            "inputs": {"flow": "flow", "image": "image"},
            "params": {"backward": backward},
        },
    }
    if image_count:
        stages["binned"] = {"type": "bin", "inputs": {"image": "image"}, "params": {"images": image_count}}
        stages["refined"]["inputs"]["image"] = "binned"
    return {"extends": "flow-network", "stages": stages, "save": ["refined"]}


@pytest.mark.parametrize(("backward", "stride"), [(True, 20), (False, 40)])
def test_stage_refines_a_flow_in_either_direction(backward, stride):
    spikes = make_moving_scene(121, 40, 56)[0].numpy()
    flow = spikeline.compute(build_graph(backward), spikes, layout="thw", stride=stride, executor="local")[
        "refined"
    ].values
    flow = -flow[::-1] if backward else flow
    assert not flow[0].any()
    assert compute_errors(flow[1:] * 20 / stride, (-2, 1)).mean() < 0.08


def test_stage_rejects_images_at_other_readouts():
    with pytest.raises(SpikelineError, match="same read-outs"):
        spikeline.compute(build_graph(image_count=2), np.zeros((121, 8, 8), bool), layout="thw")
