"""The properties of the network stages that the pipeline relies on."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from spikeline.stages.data.spikes import Intervals
from spikeline.stages.learned.flow import Flow
from tests.support.network_stages import (
    NETWORK_STAGES,
    RECONSTRUCTION_OUTPUTS,
    assert_outputs_close,
    compute_psnr,
    make_moving_scene,
    pack_spikes,
    run_network_stages,
)


@pytest.fixture(scope="module")
def scene():
    """The spikes and rates of 18 images, more than one batch. Neither the height nor the width is a multiple of 8."""
    return make_moving_scene(393, 45, 70)


@pytest.fixture(scope="module")
def single_chunk_outputs(scene):
    return run_network_stages(scene[0])


def test_planning_does_not_import_torch_or_ray():
    script = """
import sys
from spikeline.stages.learned import flow, initial, saliency, transfer
from spikeline.core.series import SPIKES, Series
for stage_class in (flow.Flow, initial.Initial, saliency.Saliency, transfer.Transfer):
    stage = stage_class()
    stage.series(dict.fromkeys(stage.inputs, Series(SPIKES, range(99), 8, 8))), stage.context(), stage.identity()
assert not {"torch", "ray", "triton"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_images_and_flow_match_ground_truth(scene, single_chunk_outputs):
    ground_truth = scene[1][20:-20:20]
    assert compute_psnr(single_chunk_outputs["initial"], ground_truth) > 43
    # The memory costs 1.2 dB on this noise-free texture, as docs/scores.md states.
    assert compute_psnr(single_chunk_outputs["image"], ground_truth) > 42
    assert not single_chunk_outputs["flow"][0].any()
    assert np.abs(single_chunk_outputs["flow"][1:] - (-2, 1)).mean() < 0.3


@pytest.mark.parametrize("images_per_chunk", [1, 5])
def test_outputs_do_not_depend_on_chunk_size(scene, single_chunk_outputs, images_per_chunk):
    assert_outputs_close(run_network_stages(scene[0], images_per_chunk=images_per_chunk), single_chunk_outputs)


def test_outputs_are_identical_in_another_thread_after_another_recording(scene, single_chunk_outputs):
    run_network_stages(make_moving_scene(61, 20, 9)[0])
    with ThreadPoolExecutor(1) as pool:
        repeated_outputs = pool.submit(run_network_stages, scene[0]).result()
    for name in NETWORK_STAGES:
        assert np.array_equal(repeated_outputs[name], single_chunk_outputs[name]), name


@pytest.mark.parametrize("size", [(1, 1), (3, 17), (16, 8)])
@pytest.mark.parametrize("level", [0, 1])
def test_tiny_black_and_saturated_frames_give_valid_outputs(size, level):
    outputs = run_network_stages(pack_spikes(np.full((81, *size), level, bool), start=7), images_per_chunk=2)
    for name, values in outputs.items():
        assert values.shape == (3, *size, *([2] if name == "flow" else []))
        assert np.isfinite(values).all()
    assert np.abs(outputs["image"] - level).mean() < 0.1


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_is_close_to_float32(precision):
    spikes, _ = make_moving_scene(81, 24, 32)
    actual, expected = (
        run_network_stages(spikes, RECONSTRUCTION_OUTPUTS, images_per_chunk=2, precision=name)
        for name in (precision, "float32")
    )
    assert 55 < compute_psnr(actual["image"], expected["image"]) < 110
    assert np.abs(actual["flow"] - expected["flow"]).mean() < 0.05


def test_setup_returns_resolved_params_that_can_be_set(scene, single_chunk_outputs):
    resolved_params = Flow().setup("cpu")
    assert resolved_params["precision"] in ("float32", "bfloat16")
    stage = Flow(iterations=1, **resolved_params)
    assert stage.setup("cpu") == resolved_params
    flow = stage.run(range(20, 60, 20), intervals=Intervals(scene[0].readouts, scene[0]), state={})
    assert np.abs(flow.numpy() - single_chunk_outputs["flow"][:2]).mean() > 0.05  # the default is four iterations
