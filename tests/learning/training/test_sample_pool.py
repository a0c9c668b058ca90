import multiprocessing
import os

import pytest
import torch

from spikeline.errors import SpikelineError
from spikeline.learning.datasets.images import ImageSequence
from spikeline.learning.saliency.batch import SaliencyBatch
from spikeline.learning.saliency.pooled_dataset import augment_batch
from spikeline.learning.simulator.sampler import RandomSampler
from spikeline.learning.ssmt.batch import SSMTBatch
from spikeline.learning.ssmt.pooled_dataset import flip_batch
from spikeline.learning.ssmt.scene_conditions import VALIDATION_CONDITIONS
from spikeline.learning.ssmt.simulated_dataset import iter_examples
from spikeline.learning.training.sample_pool import PoolConfig, SamplePool
from spikeline.stages.networks.warping import warp_image
from spikeline.storage.filesystem.location import Location
from tests.support.training import SMALL_NETWORK_OVERRIDES, checkpoints_equal, run_training


def test_pooled_run_resumes_bit_exactly_and_stops_its_workers(tmp_path, photos):
    overrides = [*SMALL_NETWORK_OVERRIDES, "steps=6", "options.pool={uses: 1, window: 2}"]
    run_training("ssmt", tmp_path / "uninterrupted", photos, *overrides)
    for stop in (3, None):
        assert stop or not checkpoints_equal(tmp_path / "uninterrupted", tmp_path / "resumed")
        run_training("ssmt", tmp_path / "resumed", photos, *overrides, stop=stop)
    assert checkpoints_equal(tmp_path / "uninterrupted", tmp_path / "resumed")
    assert not multiprocessing.active_children()


def test_samples_are_generated_once_reused_and_evicted():
    prepared, sampler = [], RandomSampler(0)
    pool = SamplePool(str, lambda scene: prepared.append(scene) or scene, PoolConfig(uses=10, window=16))
    try:
        for draw_count in range(2000):
            pool.advance_window(draw_count)
            assert pool[index := pool.sample_index(sampler, draw_count)] == str(index)
            assert len(pool._cache) + len(pool._pending) <= 24
    finally:
        pool.close()
    assert len(prepared) == len(set(prepared)) == pytest.approx(200, abs=5)


def test_worker_exit_raises_instead_of_hanging():
    pool = SamplePool(os._exit, str, PoolConfig())
    with pytest.raises(SpikelineError, match="simulates scenes died"):
        pool[1]
    pool.close()


@pytest.mark.parametrize("flip_bits", range(8))
def test_flipped_flow_is_consistent_with_flipped_images(photos, flip_bits):
    camera = VALIDATION_CONDITIONS["noisy"].build_camera(
        ImageSequence.open(Location.from_path(photos)), (48, 48), RandomSampler(3), "cpu"
    )
    batch = flip_batch(SSMTBatch.from_examples([next(iter_examples(camera, 2, 1))], "cpu"), flip_bits)

    def compute_warp_error(flow):
        return (warp_image(batch.images[:, 0], flow) - batch.images[:, 1]).abs().median()

    assert compute_warp_error(batch.flows[:, 1]) < compute_warp_error(0 * batch.flows[:, 1]) / 5
    assert (batch.spikes[:, :41].float().mean(1) - batch.images[:, 0, 0]).abs().median() < 0.015


def test_augmentation_keeps_masks_aligned_with_rates():
    torch.manual_seed(0)
    masks = torch.zeros(2, 16, 1, 32, 32)
    masks[0, ..., 8:20, 4:16] = masks[1, ..., 10:22, 8:20] = 1
    rates, augmented_masks = augment_batch(SaliencyBatch(masks * 0.5, masks))
    assert (augmented_masks - masks).abs().mean() > 0.05
    assert ((rates > 0.01) != (augmented_masks > 0)).float().mean() < 0.01
    assert rates[augmented_masks > 0.99].min() > 0.15
