"""The `fast` stage and the graph `reconstruct-fast`."""

from functools import cache

import numpy as np
import pytest
import torch

import spikeline
from spikeline.stages.classic.maf import MAF
from spikeline.stages.data.spikes import Intervals
from spikeline.stages.learned.base import split_readouts
from spikeline.stages.learned.fast import Fast
from spikeline.stages.networks.fast.motion import estimate_velocity
from spikeline.stages.networks.fast.rate_blocks import iterate_pyramids
from spikeline.stages.runtime import threads
from tests.support.emulated_gpu import EmulatedGpu
from tests.support.network_stages import compute_psnr, make_moving_scene, pack_spikes


@cache
def get_stage(precision="float32"):
    stage = Fast(precision=precision)
    stage.setup("cpu")
    return stage


def reconstruct(spikes, *, images_per_chunk=100, stride=20, stage=None):
    """Return the images of `spikes`. Each chunk receives only the context that the stage declares."""
    stage, intervals = stage or get_stage(), Intervals(spikes.readouts, spikes)
    before, after = stage.context()["intervals"]
    chunks = split_readouts(spikes.readouts[20:-20:stride], images_per_chunk)
    return np.concatenate(
        [stage.run(chunk, intervals.between(chunk[0] - before, chunk[-1] + after)).numpy() for chunk in chunks]
    )


def record_constant_light(rates, length):
    charge = np.random.default_rng(0).random(rates.shape) + np.arange(length + 1)[:, None, None] * rates
    return pack_spikes(np.diff(charge.astype(int), axis=0) > 0)


@pytest.fixture(scope="module")
def scene():
    """The spikes of seven images, and their true rates. Neither side is a multiple of 8."""
    spikes, rates = make_moving_scene(161, 45, 70)
    return spikes, (rates[20:-20:20] + rates[21:-19:20]) / 2  # `rates[t]` is the light of (t - 1, t]


@pytest.fixture(scope="module")
def images(scene):
    return reconstruct(scene[0])


def test_every_image_is_better_than_that_of_maf(scene, images):
    spikes, expected = scene
    maf_images = MAF().run(spikes.readouts[20:-20:20], Intervals(spikes.readouts, spikes))
    for image, maf_image, true_image in zip(images, maf_images, expected, strict=True):
        assert compute_psnr(image, true_image) > compute_psnr(maf_image, true_image)


@pytest.mark.parametrize("velocity", [(0.02, 0.01), (-0.5, 0.3)])
def test_velocity_of_a_translating_texture(velocity):
    spikes, _ = make_moving_scene(121, 64, 64, velocity)
    with torch.inference_mode():
        pyramid = next(iterate_pyramids(Intervals(spikes.readouts, spikes), range(60, 61), "cpu"))
        actual = estimate_velocity(pyramid).flatten(1).median(1).values
    np.testing.assert_allclose(actual, velocity, rtol=0.05)


@pytest.mark.parametrize(("images_per_chunk", "thread_count"), [(1, 1), (1, 2), (3, 2), (100, 5)])
def test_bits_do_not_depend_on_chunk_size_or_thread_count(scene, images, monkeypatch, images_per_chunk, thread_count):
    monkeypatch.setattr(threads, "_thread_count", thread_count)
    assert np.array_equal(reconstruct(scene[0], images_per_chunk=images_per_chunk), images)


@pytest.mark.parametrize("stride", [15, 120])
def test_bits_do_not_depend_on_stride(scene, images, stride):
    np.testing.assert_array_equal(reconstruct(scene[0], stride=stride)[[0, -1]], images[[0, -1]])


@pytest.mark.parametrize("rate", [0.001, 0.01, 0.13, 0.77])
def test_constant_light_has_the_true_mean(rate):
    rates = rate * np.random.default_rng(1).uniform(0.99, 1.01, (24, 24))
    spikes = record_constant_light(rates, 2101)
    assert reconstruct(spikes, stride=1030)[1].mean() == pytest.approx(rate, rel=0.02)


@pytest.mark.parametrize("shape", [(1, 1), (3, 17), (16, 8)])
@pytest.mark.parametrize("level", [0, 1])
def test_tiny_black_and_saturated_frames_keep_their_level(shape, level):
    images = reconstruct(pack_spikes(np.full((41, *shape), level, bool), start=7))
    assert images.shape == (1, *shape)
    assert np.abs(images - level).max() < 0.002


def test_isolated_hot_and_dead_pixels_are_removed():
    rates = np.random.default_rng(1).normal(0.1, 0.002, (21, 24))
    rates[5, 5], rates[12, 15], rates[20, 8] = 0.3, 0, 1
    assert np.abs(reconstruct(record_constant_light(rates, 121)) - 0.1).max() < 0.02


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_is_close_to_float32(scene, images, precision):
    assert 60 < compute_psnr(reconstruct(scene[0], stride=120, stage=get_stage(precision)), images[[0, -1]]) < 120


def test_emulated_gpu_disables_a_faulty_kernel_and_matches_cpu(scene, images, monkeypatch):
    gpu = EmulatedGpu(monkeypatch)
    gpu.kernel_faults["average_along_trajectories"] = lambda results: (results[0] * 1.01, results[1])
    stage = Fast(precision="float32")
    try:
        assert stage.setup("cuda")["disabled_kernels"] == ["average_along_trajectories"]
        assert compute_psnr(reconstruct(scene[0], stage=stage), images) > 70
    finally:
        gpu.restart_process()


def test_plain_torch_of_the_gpu_path_matches_cpu_kernels(scene, images, monkeypatch):
    monkeypatch.setattr(torch, "is_inference_mode_enabled", lambda: False)
    assert 70 < compute_psnr(reconstruct(scene[0], stride=120), images[[0, -1]]) < 200


def test_graph_gives_the_images_of_the_stage(scene, images):
    options = {"layout": "thw", "precision": "float32", "device": "cpu", "executor": "local", "chunk": 40}
    actual = spikeline.compute("reconstruct-fast", scene[0].numpy(), **options)["image"]
    np.testing.assert_allclose(actual, images, atol=1e-7)


@pytest.mark.gpu
def test_gpu_matches_cpu_and_is_deterministic(scene, images):
    stage = Fast()
    stage.setup("cuda")
    actual = reconstruct(scene[0], stage=stage)
    assert compute_psnr(actual, images) > 60
    assert np.array_equal(reconstruct(scene[0], images_per_chunk=2, stage=stage), actual)
