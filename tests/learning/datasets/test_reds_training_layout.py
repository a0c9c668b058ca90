"""The REDS benchmark's training clips have 41 read-outs and five true images each."""

import numpy as np
import pytest
from PIL import Image

from spikeline.api.evaluate import evaluate
from spikeline.errors import SpikelineError
from spikeline.learning.ssmt.dataset import open_ssmt_dataset
from spikeline.learning.ssmt.simulated_dataset import SamplingOptions
from spikeline.learning.training.task import TrainingSetup
from spikeline.storage.filesystem.location import Location
from tests.support.recording_files import make_scene, save_dat, simulate_spikes


@pytest.fixture
def dataset(tmp_path):
    for seed, split in enumerate(("train", "test")):
        light = make_scene((64, 48), seed)
        for name in ("input", "gt"):
            (tmp_path / split / name).mkdir(parents=True)
        save_dat(tmp_path / split / f"input/{split}_key_id21.dat", simulate_spikes(0.6 * light, 41))
        for key in (7, 14, 21, 28, 35):
            gray = np.rint(255 * light * (key == 21)).astype("u1")
            Image.fromarray(gray).save(tmp_path / split / f"gt/{split}_key_id{key}.png")
    return tmp_path


@pytest.mark.parametrize(("directory", "split"), [("train", "train"), ("", "test")])
def test_evaluation_scores_only_the_center_image(directory, split, dataset):
    (row,) = evaluate(["tfp"], dataset / directory, executor="local").rows
    assert list(row.scores_by_recording) == [f"{split}_key_id21"]
    assert row.overall_means.get_means()["psnr"] > 30


def test_training_uses_only_the_center_image(dataset):
    setup = TrainingSetup(data=Location.from_path(dataset))
    data = open_ssmt_dataset(setup, SamplingOptions(size=32, clips=1, batch=1), seed=0)
    for example in (*data.sample_examples(0), *data.get_validation_examples()["recorded"]):
        assert np.abs(example.intervals.spikes.numpy().mean(0) - example.images[0].numpy()).max() < 0.03
    with pytest.raises(SpikelineError, match=r"set options\.clips=1 and networks\.transfer=null"):
        open_ssmt_dataset(setup, SamplingOptions(size=32, clips=4), seed=0).sample_examples(0)
