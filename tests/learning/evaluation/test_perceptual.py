import os
from urllib.error import URLError

import numpy as np
import pytest
import scipy.io
import skimage.data
import torch

from spikeline import SpikelineError
from spikeline.learning.evaluation.metrics.model_files import load_tensors
from spikeline.learning.evaluation.metrics.perceptual import PerceptualMetrics

PHOTO = torch.from_numpy(skimage.data.astronaut()[:200, 100:400]).permute(2, 0, 1) / 255


@pytest.fixture
def niqe(tmp_path, monkeypatch):
    """NIQE with a synthetic model in place of the download."""
    model = {"mu_prisparam": np.full((1, 36), 0.5), "cov_prisparam": np.eye(36) / 100}
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", lambda url, file: scipy.io.savemat(file, model))
    return PerceptualMetrics(["niqe"])


def test_niqe_matches_pyiqa(niqe):
    """The expected value is that of pyiqa 0.1.16's `calculate_niqe`, with the same model."""
    assert niqe(PHOTO, None)["niqe"] == pytest.approx(41.3645, rel=2e-3)


@pytest.mark.parametrize("image", [PHOTO[:, :95], PHOTO[:, :96, :191], torch.zeros(200, 200)])
def test_niqe_rejects_fewer_than_two_textured_patches(niqe, image):
    with pytest.raises(SpikelineError, match="niqe is undefined"):
        niqe(image, None)


def test_failed_download_names_the_model_directory(tmp_path, monkeypatch):
    def fail_download(url, file):
        raise URLError("no route")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", fail_download)
    with pytest.raises(SpikelineError, match=f"no route.*{tmp_path}/hub/checkpoints"):
        PerceptualMetrics(["niqe"])


@pytest.mark.parametrize("is_zip", [False, True])
def test_model_file_with_code_is_refused(tmp_path, is_zip):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    for name, contents in (("tensors.pt", {"a": torch.ones(2)}), ("code.pt", {"a": Payload()})):
        torch.save(contents, tmp_path / name, _use_new_zipfile_serialization=is_zip)
    assert load_tensors(tmp_path / "tensors.pt")["a"].tolist() == [1, 1]
    with pytest.raises(SpikelineError, match="not a file of tensors"):
        load_tensors(tmp_path / "code.pt")
    assert not (tmp_path / "executed").exists()
