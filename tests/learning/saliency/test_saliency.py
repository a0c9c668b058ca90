import io
import json
import math

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import spikeline
from spikeline.errors import SpikelineError
from spikeline.learning.datasets.image_mask_pairs import ImageMaskPair, find_image_mask_pairs
from spikeline.learning.evaluation.metrics.energy import count_operations
from spikeline.learning.saliency.batch import SaliencyBatch
from spikeline.learning.saliency.dataset import open_saliency_dataset
from spikeline.learning.saliency.empty_scenes import cover_objects, crop_background, make_empty_pair
from spikeline.learning.saliency.simulated_dataset import SceneMix
from spikeline.learning.saliency.task import SaliencyTask
from spikeline.learning.saliency.transport import FIXED_DISTANCES, Critic
from spikeline.learning.simulator.sampler import RandomSampler
from spikeline.learning.training.config import BUILT_IN_CONFIGS, load_config
from spikeline.learning.training.launch import train
from spikeline.stages.data.spikes import Intervals
from spikeline.stages.learned.saliency import Saliency, get_step_readouts
from spikeline.stages.networks import weights
from spikeline.stages.networks.layers import Conv
from spikeline.stages.networks.settings import SaliencySettings
from spikeline.stages.networks.sota.motion_head import estimate_local_motion, remove_camera_motion
from spikeline.stages.networks.sota.saliency_net import (
    SaliencyNet,
    compute_residual_motion,
    resize_maps,
    standardize_rates,
)
from spikeline.storage.filesystem.location import Location
from tests.support.network_stages import make_moving_scene
from tests.support.saliency_pairs import encode_png, make_disc_mask, write_disc_pairs, write_file

SMALL_BATCH_OVERRIDES = ["precision=float32", "steps=2", "options={batch: 2, validation_clips: 1}"]
SMALL_NETWORK_OVERRIDE = "networks.saliency.settings={size: 32, widths: [4, 4, 8, 8, 16], heads: 2, debias_blocks: 1}"
PRESETS = [name for name in BUILT_IN_CONFIGS.list_names() if name.startswith("sota")]


def train_saliency(name, out, data, *overrides, **options):
    config = load_config(name, [*SMALL_BATCH_OVERRIDES, *overrides])
    return train(config, out, data=data, device="cpu", thread_count=1, log=lambda _: None, **options)["saliency"]


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return write_disc_pairs(tmp_path_factory.mktemp("pairs"), 40)


@pytest.fixture
def skip_validation(monkeypatch):
    monkeypatch.setattr(SaliencyTask, "validate", lambda _: {})


@pytest.fixture
def svs(tmp_path):
    """Return a directory in the SVS layout. Each recording has a disc that is bright only near the middle read-out."""
    rng, times = np.random.default_rng(0), np.arange(400)[:, None, None]
    for sequence in ("00001", "00002", "00003"):
        mask = make_disc_mask(rng)
        charge = rng.random(mask.shape) + np.where(mask & (abs(times - 190) < 30), 0.5, 0.1).cumsum(0)
        spikes = np.diff(charge.astype(int), axis=0, prepend=0) > 0
        file = io.BytesIO()
        np.save(file, np.packbits(spikes, axis=0, bitorder="little"))
        write_file(tmp_path / f"svs/{sequence}/spike_numpy/00000.npy", file.getvalue())
        write_file(tmp_path / f"svs/{sequence}/label/00000.png", encode_png(mask))
    return tmp_path / "svs"


def test_training_from_random_weights_outperforms_center_prior(tmp_path, pairs):
    overrides = ("steps=40", "options={batch: 4, validation_clips: 2}", "optimiser={rate: 0.02, warmup: 2}")
    train_saliency("saliency-small", tmp_path, pairs, SMALL_NETWORK_OVERRIDE, *overrides)
    scores = json.loads((tmp_path / "validation.json").read_text())
    assert scores["all/s_measure"] > scores["centre_prior/s_measure"] + 0.1
    assert scores["all/mae"] < scores["centre_prior/mae"]


@pytest.mark.usefixtures("skip_validation")
@pytest.mark.parametrize("name", [*PRESETS, "saliency", "saliency-long"])
def test_config_trains_every_layer_and_its_weights_run_in_the_stage(tmp_path, pairs, name):
    first = load_file(
        train_saliency(name, tmp_path / "run", pairs, SMALL_NETWORK_OVERRIDE, "steps=3", "optimiser.warmup=0", stop=1)
    )
    before = load_file(tmp_path / "run/checkpoint.safetensors")
    file = train_saliency(name, tmp_path / "run", pairs, SMALL_NETWORK_OVERRIDE, "steps=3", "optimiser.warmup=0")
    after = load_file(tmp_path / "run/checkpoint.safetensors")
    layers = [key for key in first if first[key].ndim == 4 and not key.startswith("side_outputs")]
    assert not [
        key
        for key in layers
        if torch.equal(*(checkpoint[f"task.networks.saliency.{key}"] for checkpoint in (before, after)))
    ]

    np.packbits(np.random.default_rng(0).random((61, 24, 40)) < 0.3).tofile(tmp_path / "clip.dat")
    spikeline.run(
        "saliency",
        tmp_path / "clip.dat",
        out=tmp_path / "out.zarr",
        size="40x24",
        insist=True,
        set={"saliency.weights": str(file)},
        executor="local",
    )
    maps = np.asarray(spikeline.open_run(tmp_path / "out.zarr")["clip"]["saliency"])
    assert maps.shape == (2, 24, 40)
    assert 0 < maps.min() <= maps.max() < 1


def test_stage_uses_step_count_from_weights_file(tmp_path):
    spikes = make_moving_scene(61, 24, 40)[0]
    intervals, network = Intervals(spikes.readouts, spikes), Saliency().load_network()
    for steps in (1, 3):
        weights.save_weights(
            network, network.settings.model_copy(update={"size": 32, "steps": steps}), tmp_path / f"{steps}"
        )
        stage = Saliency(weights=tmp_path / f"{steps}", precision="float32")
        stage.setup("cpu")
        with torch.no_grad():
            logits, _ = network(resize_maps(intervals.at(get_step_readouts(40, steps)).rates("cpu"), 32)[:, None])
        expected = torch.nn.functional.interpolate(logits[-1], (24, 40), mode="bilinear")[0, 0].sigmoid()
        np.testing.assert_allclose(stage.run(range(20, 41, 20), intervals).numpy()[1], expected, atol=2e-3)


def test_presets_are_distinct():
    assert len({load_config(name).model_dump_json() for name in PRESETS}) == len(PRESETS) == 12


@pytest.mark.usefixtures("skip_validation")
def test_run_with_critic_resumes_bit_exactly(tmp_path, pairs):
    train_saliency("sota", tmp_path / "uninterrupted", pairs, SMALL_NETWORK_OVERRIDE)
    for stop in (1, 2):
        train_saliency("sota", tmp_path / "resumed", pairs, SMALL_NETWORK_OVERRIDE, stop=stop)
    uninterrupted, resumed = (
        load_file(tmp_path / name / "checkpoint.safetensors") for name in ("uninterrupted", "resumed")
    )
    assert any("critic" in key for key in uninterrupted)
    assert all(torch.equal(uninterrupted[key], resumed[key]) for key in uninterrupted)
    assert not any("critic" in key for key in load_file(tmp_path / "uninterrupted/saliency.safetensors"))


@pytest.mark.usefixtures("skip_validation")
def test_fine_tuning_updates_weights_but_not_batch_norm_statistics(tmp_path, pairs):
    overrides = ("steps=1", "options={batch: 1, clip_steps: [2]}", "optimiser={type: adam, warmup: 0}")
    new, old = (
        load_file(train_saliency("saliency-fine-tune", tmp_path, pairs, *overrides)),
        load_file(Saliency().weights_file),
    )
    assert 0 < (new["stem.weight"] - old["stem.weight"]).abs().max() < 1e-3
    assert torch.equal(new["stem.norm.running_mean"], old["stem.norm.running_mean"])


@pytest.mark.usefixtures("skip_validation")
def test_motion_head_is_added_and_trained_alone(tmp_path, pairs):
    old = load_file(train_saliency("saliency", tmp_path / "first", pairs, SMALL_NETWORK_OVERRIDE))
    files = [
        train_saliency("saliency-motion", tmp_path / f"{n}", pairs, start_from=[tmp_path / "first"], stop=n)
        for n in (1, 2)
    ]
    after_one_step, after_two_steps = map(load_file, files)
    assert all(torch.equal(old[key], after_two_steps[key]) for key in old)
    assert (head := after_two_steps.keys() - old.keys())
    assert not [
        key for key in head if after_two_steps[key].ndim == 4 and torch.equal(after_one_step[key], after_two_steps[key])
    ]


def test_residual_motion_detects_local_motion_and_suppresses_panning():
    y, x = torch.meshgrid(torch.arange(64.0), torch.arange(64.0), indexing="ij")
    now, before = ((x / 4 + shift).sin().mul((y / 5).cos())[None, None] for shift in (0, 0.2))
    residual = compute_residual_motion(now, torch.where(x < 16, before, now))[0, 0]
    assert residual[:, :8].mean() > 0 > residual[:, 8:].mean()
    assert compute_residual_motion(now, before).std() < residual.std() / 3


def test_simulated_masks_are_aligned_with_still_and_moving_objects(pairs):
    data = open_saliency_dataset(Location.from_path(pairs), None, size=64)
    batches = {
        condition: SaliencyBatch.concatenate(clips, "cpu") for condition, clips in data.get_validation_clips(4).items()
    }
    for condition in ("still", "panning", "moving", "fine"):
        rates, masks = batches[condition]
        assert (rates[masks > 0.99] > 0.3).float().mean() > 0.97
        assert (rates[masks < 0.01] < 0.3).float().mean() > 0.97
    still, moving = batches["still"].masks, batches["moving"].masks
    assert torch.equal(still[0], still[-1])
    assert (moving >= still - 1e-4).all()
    assert (moving[0] - moving[-1]).abs().sum() > 50
    assert not {id(pair) for pair in data.pairs} & {id(pair) for pair in data.validation_pairs}


def test_empty_scenes_hold_no_pixel_of_the_object():
    for seed in range(20):
        sampler = RandomSampler(seed)
        mask = torch.from_numpy(make_disc_mask(sampler.rng)).float()
        pair = ImageMaskPair(torch.where(mask > 0, torch.nan, 0.3), mask)
        assert crop_background(pair, sampler).isfinite().all()
        assert cover_objects(pair, torch.zeros(4, 4)).isfinite().all()
        image, empty_mask = make_empty_pair(pair, sampler)
        assert image.isfinite().all()
        assert not empty_mask.any()


@pytest.mark.parametrize("side", [1, 16])
def test_empty_scene_of_a_pair_without_background_is_a_wall(side):
    image, _ = make_empty_pair(ImageMaskPair(torch.rand(side, side), torch.ones(side, side)), RandomSampler(0))
    assert (image - image.mean()).abs().max() < 0.4 * image.mean()


def test_scene_mix_selects_empty_scenes_and_extra_pairs(pairs):
    def sample_mask(**fractions):
        mix = SceneMix(extra_pairs=[lambda: ImageMaskPair(torch.ones(8, 8), torch.ones(8, 8))], **fractions)
        dataset = open_saliency_dataset(Location.from_path(pairs), None, size=32, mix=mix)
        return dataset.sample_clip(RandomSampler(0), 1).masks

    assert 0.05 < sample_mask().mean() < 0.5
    assert sample_mask(extra_fraction=1).min() > 0.99
    assert not sample_mask(empty_fraction=1).any()
    assert sample_mask(empty_fraction=1, moving_fraction=1).any()


def test_archive_and_directory_give_the_same_pairs(tmp_path, pairs):
    files = [(pairs / f"{part}/{index}.png").read_bytes() for index in range(3) for part in ("images", "masks")]
    offsets = np.cumsum([0, *map(len, files)])
    np.savez(tmp_path / "pairs.npz", data=np.frombuffer(b"".join(files), np.uint8), offsets=offsets)
    from_archive, from_directory = (
        find_image_mask_pairs(Location.from_path(tmp_path / "pairs.npz")),
        find_image_mask_pairs(Location.from_path(pairs)),
    )
    assert len(from_archive) == 3
    assert torch.equal(torch.stack(from_archive[2]()), torch.stack(from_directory[2]()))


def test_svs_masks_are_aligned_with_the_middle_readout(tmp_path, svs):
    data = open_saliency_dataset(Location.from_path(svs), None, size=32)
    rates, masks = data.sample_clip(RandomSampler(0), 5)
    assert (len(rates), len(masks), len(data.recordings), len(data.validation_recordings)) == (5, 1, 2, 1)
    assert rates[:, masks[0] > 0.99].min() > 0.4 > 0.15 > rates[:, masks[0] < 0.01].max()
    train_saliency("sota", tmp_path / "run", svs, SMALL_NETWORK_OVERRIDE, "options.weights.coarse=1")
    assert 0 < json.loads((tmp_path / "run/validation.json").read_text())["recorded/s_measure"] < 1


def test_invalid_data_raises_before_writing(tmp_path, pairs, svs):
    image = encode_png(np.zeros((8, 8)))
    for name in (
        "unpaired/images/a.png",
        "unpaired/masks/b.png",
        "invalid.npz",
        "mismatched/images/a.png",
        "mismatched/images/b.png",
    ):
        write_file(tmp_path / name, image)
    for name in ("a", "b"):
        write_file(tmp_path / f"mismatched/masks/{name}.png", encode_png(np.zeros((8, 9))))
    write_file(tmp_path / "no_recording/1/label/a.png", image)
    write_file(tmp_path / "no_recording/1/spike_numpy/b.npy", b"")
    messages_by_path = {
        None: "give `data`",
        tmp_path / "absent": "does not exist",
        tmp_path / "unpaired": "a.png has no mask",
        tmp_path / "invalid.npz": "not an archive",
        tmp_path / "mismatched": "8x8, but its mask is 9x8",
        tmp_path / "no_recording": "a.png has no recording",
        pairs / "images": "neither images/ and masks/",
    }
    for data, message in messages_by_path.items():
        with pytest.raises(SpikelineError, match=message):
            train_saliency("sota", tmp_path / "run", data, SMALL_NETWORK_OVERRIDE)
    with pytest.raises(SpikelineError, match="must hold SVS sequences"):
        train_saliency("sota", tmp_path / "run", svs, SMALL_NETWORK_OVERRIDE, validation=pairs)
    with pytest.raises(SpikelineError, match="3 heads do not divide"):
        train_saliency("sota", tmp_path / "run", pairs, "networks.saliency.settings.heads=3")
    with pytest.raises(SpikelineError, match="no `motion_head`"):
        train_saliency(
            "sota", tmp_path / "run", pairs, SMALL_NETWORK_OVERRIDE, "networks.saliency.settings.motion_head=8"
        )
    assert not (tmp_path / "run").exists()


def test_critic_estimates_distance_and_gradients_are_isolated():
    torch.manual_seed(0)
    critic, maps, masks = Critic(), torch.full((2, 1, 16, 16), 0.4, requires_grad=True), torch.full((2, 1, 16, 16), 0.5)
    optimizer = torch.optim.Adam(critic.parameters(), 5e-4, (0.5, 0.9))
    for _ in range(300):
        optimizer.zero_grad()
        critic.compute_loss(maps, masks).backward()
        optimizer.step()
    assert maps.grad is None
    optimizer.zero_grad()
    distance = critic.compute_distance(maps, masks)
    assert distance.item() == pytest.approx(
        0.1, rel=0.15
    )  # between two point masses, the distance equals the transport cost
    distance.backward()
    assert maps.grad.mean() < 0
    assert all(weight.grad is None for weight in critic.parameters())


@pytest.mark.parametrize(("name", "expected"), [("euclidean", 0.5**0.5), ("kl", math.log(2)), ("js", 0.2158)])
def test_fixed_distances_match_closed_form_values(name, expected):
    masks = torch.tensor([1.0, 0]).view(1, 1, 1, 2)
    assert FIXED_DISTANCES[name](torch.ones_like(masks), masks).item() == pytest.approx(expected, abs=1e-3)
    assert FIXED_DISTANCES[name](masks, masks).item() == pytest.approx(0, abs=2e-3)


def test_energy_counts_spikes_as_additions_and_real_values_as_multiplications():
    layer, spikes = Conv(4, 6, 1), torch.eye(4).view(1, 4, 2, 2)
    assert count_operations(layer, spikes).joules == pytest.approx(4 * 6 * 0.9e-12, abs=0)
    assert count_operations(layer, spikes / 2).joules == pytest.approx(16 * 6 * 4.6e-12, abs=0)
    assert count_operations(lambda x: x[0] @ torch.rand(2, 3), spikes).additions == 4 * 3


def test_sota_preset_has_real_inputs_only_in_stem_gates_and_pointwise_convolutions():
    torch.manual_seed(0)
    settings = SaliencySettings(**load_config("sota", [SMALL_NETWORK_OVERRIDE]).networks["saliency"].settings)
    counts = count_operations(SaliencyNet(settings), torch.rand(1, 2, 1, 32, 32))
    assert counts.multiply_adds == 2 * (32 * 32 * 9 * 4 + 16 * (8 + 8 + 4) + 2 * 2 * 3 * 16 * 16)
    assert 0.05 < counts.firing_rate < 0.95


def test_camera_motion_removal_preserves_object_motion():
    def make_standardized_rates(speed):
        return standardize_rates(torch.from_numpy(make_moving_scene(5, 128, 128, speed)[1]).float())[None]

    maps, patch = make_standardized_rates((1.2, -0.6)), np.s_[..., 40:88, 40:88]
    maps[patch] = make_standardized_rates((0, -0.6))[patch]
    flow = estimate_local_motion(remove_camera_motion(maps))[0][0]
    assert flow[:, 2:4, 2:-2].norm(dim=0).mean() < 0.1
    assert flow[:, 7:9, 7:9].mean((1, 2)).tolist() == pytest.approx([0.6, 0], abs=0.2)
