import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from spikeline import simulate
from spikeline.errors import SpikelineError
from spikeline.learning.datasets.images import ImageSequence
from spikeline.learning.simulator.sampler import RandomSampler
from spikeline.learning.ssmt.recorded_dataset import RecordedSSMTDataset, find_labeled_recordings
from spikeline.learning.ssmt.scene_conditions import VALIDATION_CONDITIONS
from spikeline.learning.ssmt.simulated_dataset import SamplingOptions, iter_examples
from spikeline.learning.training.config import OptimizerConfig
from spikeline.learning.training.optimizers import get_learning_rate
from spikeline.learning.training.trainer import _clip_gradients
from spikeline.stages.data.spikes import Intervals
from spikeline.stages.learned.initial import Initial
from spikeline.stages.networks import weights
from spikeline.stages.networks.settings import ClipSettings
from spikeline.stages.networks.weights import get_shipped_path
from spikeline.storage.filesystem.location import Location
from spikeline.storage.store.xarray_reader import open_run
from tests.support.training import SMALL_NETWORK_OVERRIDES, checkpoints_equal, run_training


@pytest.fixture(scope="module")
def uninterrupted_run(tmp_path_factory, photos):
    out = tmp_path_factory.mktemp("uninterrupted")
    run_training("ssmt", out, photos, *SMALL_NETWORK_OVERRIDES, "steps=4", "validate_every=4")
    return out


def test_resumed_run_is_bit_identical_to_uninterrupted_run(tmp_path, photos, uninterrupted_run):
    for stop in (1, 3):
        run_training("ssmt", tmp_path, photos, *SMALL_NETWORK_OVERRIDES, "steps=4", stop=stop)
        assert not checkpoints_equal(tmp_path, uninterrupted_run)
    run_training("ssmt", tmp_path, photos, *SMALL_NETWORK_OVERRIDES, "steps=4")
    assert checkpoints_equal(tmp_path, uninterrupted_run)


def test_losses_and_scores_are_logged_to_tensorboard(uninterrupted_run):
    events = EventAccumulator(str(uninterrupted_run / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("training/loss")] == [1, 2, 3, 4]
    last = events.Scalars("validation/dark/image_psnr")[-1]
    assert last.step == 4
    assert last.value == pytest.approx(
        json.loads((uninterrupted_run / "validation.json").read_text())["dark/image_psnr"]
    )


def test_two_processes_sample_different_batches_and_average_gradients(tmp_path, photos, uninterrupted_run):
    run_training("ssmt", tmp_path, photos, *SMALL_NETWORK_OVERRIDES, "steps=4", processes=2)
    distributed, single = (
        load_file(directory / "checkpoint.safetensors") for directory in (tmp_path, uninterrupted_run)
    )
    assert not torch.allclose(distributed["carried.0.memory"], distributed["carried.1.memory"], atol=0.01)
    momentum = "optimiser.0.0.momentum"
    assert not torch.allclose(distributed[momentum], single[momentum], rtol=0.01, atol=0)


def test_fine_tuning_starts_from_shipped_weights_and_writes_only_trained_networks(tmp_path, photos):
    files = run_training(
        "ssmt-fine-tune",
        tmp_path,
        photos,
        "networks.initial.train=false",
        "steps=1",
        "optimiser={warmup: 0, rate: 1.0e-3}",
    )
    assert list(files) == ["transfer"]
    before, after = load_file(get_shipped_path("transfer")), load_file(files["transfer"])
    assert 0 < max((before[name] - after[name]).abs().max() for name in before) < 0.01


def test_directory_with_another_run_or_other_files_is_rejected(tmp_path, photos, uninterrupted_run):
    with pytest.raises(SpikelineError, match="seed = 0, not 1"):
        run_training("ssmt", uninterrupted_run, photos, *SMALL_NETWORK_OVERRIDES, "seed=1")
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(SpikelineError, match="something other than a training run"):
        run_training("ssmt", tmp_path, photos)


def test_resume_rejects_changed_data_or_frozen_weights(tmp_path, photos):
    data, start = shutil.copytree(photos, tmp_path / "photos"), tmp_path / "start"
    start.mkdir()
    file = shutil.copyfile(get_shipped_path("flow"), start / "flow.safetensors")
    overrides = ["networks={initial: {train: true}, transfer: {train: false}}", "options.weights.initial=0"]

    def resume_training(**options):
        return run_training("ssmt-fine-tune", data / "run", data, *overrides, "options.weights.offsets=0", **options)

    for stop in (1, 2):  # the image loss reaches `initial` through the frozen `transfer`
        tuned = resume_training(start_from=[start], stop=stop)["initial"]
    assert not torch.equal(*(load_file(path)["decoder.weight"] for path in (tuned, get_shipped_path("fast"))))
    with pytest.raises(SpikelineError, match=r"files\.validation"):
        resume_training(start_from=[start], validation=photos)
    file.write_bytes(file.read_bytes()[:-2] + b"\1\2")
    with pytest.raises(SpikelineError, match=r"frozen\.flow"):
        resume_training(start_from=[start])
    shutil.copy(next(photos.iterdir()), data / "another.png")
    with pytest.raises(SpikelineError, match=r"files\.data"):
        resume_training(start_from=[start])


@pytest.mark.parametrize(
    ("name", "override", "message"),
    [
        ("smst", "seed=0", "did you mean 'ssmt'"),
        ("missing.yaml", "seed=0", "missing.yaml: No such file"),
        ("loop.yaml", "seed=0", "extend itself"),
        ("ssmt", "seed", "KEY=VALUE"),
        ("ssmt", "seed=[", "not valid YAML"),
        ("ssmt", "task=sing", "unknown task"),
        ("ssmt", "optimiser.rat=1", "optimiser.rat"),
        ("ssmt", "options.size=20", "multiple of 8"),
        ("ssmt", "networks.flow.train=false", "needs trained weights"),
        ("ssmt-fine-tune", "networks.transfer.settings.width=8", "start=random"),
        ("ssmt-fine-tune", "networks.transfer.train=[fuze]", "did you mean 'fuse'"),
        ("ssmt-long", "networks={initial: null, flow: {train: false}, transfer: null}", "trains no network"),
    ],
)
def test_invalid_config_raises_before_writing(tmp_path, monkeypatch, photos, name, override, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loop.yaml").write_text("extends: loop.yaml")
    with pytest.raises(SpikelineError, match=message):
        run_training(name, tmp_path / "out", photos, override)
    assert not (tmp_path / "out").exists()


def test_learning_rate_has_warmup_and_linear_or_step_decay():
    linear_config = OptimizerConfig(rate=1, warmup=9, hold=0.5)
    assert [get_learning_rate(step, 100, linear_config) for step in (0, 9, 50, 75)] == pytest.approx([0.1, 1, 1, 0.5])
    step_config = OptimizerConfig(rate=1, warmup=0, hold=1, drop=0.9, drop_every=25)
    assert [get_learning_rate(step, 100, step_config) for step in (0, 24, 25, 99)] == pytest.approx([1, 1, 0.9, 0.729])


@pytest.mark.parametrize(
    ("gradient", "max_norm", "expected"),
    [
        ([3.0, 4.0], 1, [0.6, 0.8]),
        ([3.0, 4.0], torch.inf, [3, 4]),
        *(([3.0, value], limit, [0, 0]) for value in (torch.inf, torch.nan, 1e30) for limit in (1, torch.inf)),
    ],
)
def test_gradients_are_clipped_or_zeroed_if_their_norm_is_not_finite(gradient, max_norm, expected):
    weight = torch.nn.Parameter(torch.zeros(2))
    weight.grad = torch.tensor(gradient)
    _clip_gradients([weight], max_norm)
    assert weight.grad.tolist() == pytest.approx(expected)


def test_example_intervals_match_those_of_the_whole_recording(photos):
    def build_camera():
        return VALIDATION_CONDITIONS["slow"].build_camera(
            ImageSequence.open(Location.from_path(photos)), (16, 16), RandomSampler(0), "cpu"
        )

    first, second = iter_examples(build_camera(), 3, 2, starts_recording=True)
    assert (first.is_continuation, second.is_continuation, second.intervals.readouts) == (False, True, range(60, 141))
    expected = Intervals(range(60, 141), build_camera().record_spikes(1200)).numpy()
    assert (second.intervals.numpy() == expected).mean() > 0.999  # the last spikes are extrapolated, not simulated


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    """Return a directory of two simulated recordings in the REDS layout."""
    directory = tmp_path_factory.mktemp("recordings")
    (directory / "gt").mkdir()
    for seed in range(2):
        name = f"{seed}_key_id61"
        simulate("scene", str(directory / "input" / f"{name}.dat"), size="40x24", length="101", seed=seed, speed=0.03)
        true_image = open_run(directory / "input" / f"{name}.truth.zarr")[name]["true_image"].sel(readout=60).values
        Image.fromarray((true_image / 0.6 * 255).round().astype(np.uint8)).save(directory / "gt" / f"{name}.png")
    return directory


def test_recording_crop_is_aligned_with_ground_truth(recordings):
    data = RecordedSSMTDataset(
        find_labeled_recordings(Location.from_path(recordings), 0.6), [], SamplingOptions(size=16, clips=2), (0,)
    )
    for example in data.sample_examples(0):
        assert example.intervals.readouts == range(20, 81)
        assert np.abs(example.intervals.spikes.between(40, 80).numpy().mean(0) - example.images.numpy()).mean() < 0.015


def test_simulated_store_provides_ground_truth_for_every_clip(tmp_path):
    simulate("scene", str(tmp_path), size="40x24", length="141", speed=0.03, light=0.3)
    data = RecordedSSMTDataset(
        find_labeled_recordings(Location.from_path(tmp_path), 0.6), [], SamplingOptions(size=16, clips=3), (0,)
    )
    for example in data.sample_examples(0):
        assert (example.gain, len(example.images)) == (0.3, 3)
        for center, image in zip(example.intervals.readouts[20:-20:20], example.images.numpy(), strict=True):
            spikes = example.intervals.spikes.between(center - 20, center + 20)
            assert np.abs(spikes.numpy().mean(0) - image).mean() < 0.012


def test_recordings_can_train_image_networks_but_not_flow(tmp_path, recordings):
    assert list(run_training("ssmt-fine-tune", tmp_path / "a", recordings, "steps=1", "validate_every=1")) == [
        "initial",
        "transfer",
    ]
    scores = json.loads((tmp_path / "a" / "validation.json").read_text())
    assert scores["recorded/image_psnr"] > scores["recorded/tfp_psnr"]
    with pytest.raises(SpikelineError, match="no true flow"):
        run_training("ssmt-long", tmp_path / "b", recordings)
    with pytest.raises(SpikelineError, match=r"too few for options\.clips = 4"):
        run_training("ssmt-fine-tune", tmp_path / "b", recordings, "options.clips=4")
    copy = shutil.copytree(recordings, tmp_path / "copy")
    (copy / "input" / "0_key_id61.dat").unlink()
    with pytest.raises(SpikelineError, match="has no recording"):
        run_training("ssmt-fine-tune", tmp_path / "b", copy)


def test_review_head_is_added_trained_alone_and_resumes_bit_exactly(tmp_path, photos):
    overrides = ["steps=4", "options={draws: 2, draw_every: 2, images: 2, cuts: 0.5, light_jumps: 0.5}"]
    first = run_training("ssmt", tmp_path / "first", photos, *SMALL_NETWORK_OVERRIDES, "steps=1")["transfer"]
    for out, stop in (("uninterrupted", None), ("resumed", 1), ("resumed", 3), ("resumed", None)):
        file = run_training("ssmt-review", tmp_path / out, photos, *overrides, start_from=[first.parent], stop=stop)[
            "transfer"
        ]
    assert checkpoints_equal(tmp_path / "uninterrupted", tmp_path / "resumed")
    before, after = load_file(first), load_file(file)
    assert all(torch.equal(before[name], after[name]) for name in before)
    assert {name.split(".")[0] for name in after.keys() - before.keys()} == {"review"}


def test_short_training_from_random_weights_outperforms_tfp_on_dark_scenes(tmp_path, photos):
    overrides = [
        SMALL_NETWORK_OVERRIDES[0],
        "networks={flow: null, transfer: null}",
        "optimiser={warmup: 0, rate: 5e-3}",
        "steps=40",
    ]
    run_training("ssmt", tmp_path, photos, *overrides, "validate_every=40")
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    before, after = (event.value for event in events.Scalars("validation/dark/initial_psnr"))
    assert after > max(before + 1, events.Scalars("validation/dark/tfp_psnr")[-1].value)


def test_merge_network_trains_and_resumes_bit_exactly(tmp_path, photos):
    overrides = ["steps=3", "validate_every=0", "options={draws: 2, draw_every: 2}"]
    for out, stop in (("uninterrupted", None), ("resumed", 1), ("resumed", None)):
        files = run_training("ssmt-merge", tmp_path / out, photos, *overrides, stop=stop)
    assert list(files) == ["merge"]
    assert checkpoints_equal(tmp_path / "uninterrupted", tmp_path / "resumed")


def test_resume_is_refused_if_the_shipped_architecture_has_changed(tmp_path, photos):
    arguments = "ssmt-fine-tune", tmp_path, photos, "steps=2", "validate_every=0"
    run_training(*arguments, stop=1)
    weights.save_weights(Initial().load_network(), ClipSettings(), tmp_path / "initial.safetensors")
    with pytest.raises(SpikelineError, match="has other settings than this release"):
        run_training(*arguments)
