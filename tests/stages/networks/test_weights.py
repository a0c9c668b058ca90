"""A stage loads exactly the weights in its file, or raises an error."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from spikeline.errors import InputError, SpikelineError
from spikeline.stages.data.spikes import Intervals
from spikeline.stages.learned.initial import Initial
from spikeline.stages.networks import weights
from spikeline.stages.networks.settings import ClipSettings
from spikeline.stages.networks.ssmt.clip_net import ClipNet
from tests.support.network_stages import make_moving_scene

SHIPPED_PATH = Initial().weights_file


def write_weights(path, tensors, **settings):
    save_file(tensors, path, {weights.METADATA_KEY: json.dumps({"network": "initial", "settings": settings})})


def test_identity_depends_on_content_not_path(tmp_path):
    path = shutil.copyfile(SHIPPED_PATH, tmp_path / "copy.safetensors")
    assert Initial(weights=path).identity() == Initial().identity() != Initial(precision="float32").identity()
    with path.open("r+b") as file:
        file.seek(-2, os.SEEK_END)
        file.write(b"\1\2")
    os.utime(path, (1, 1))
    assert Initial(weights=path).identity() != Initial().identity()


@pytest.mark.parametrize(
    ("create_file", "message"),
    [
        (lambda path: None, "no weights file"),
        (lambda path: path.mkdir(), "no weights file"),
        (lambda path: path.touch(), "not a safetensors file"),
        (lambda path: torch.save({"a": torch.ones(9)}, path), "not a safetensors file"),
        (lambda path: path.write_bytes(SHIPPED_PATH.read_bytes()[:-10]), "truncated"),
        (lambda path: save_file({"a": torch.ones(9)}, path), "names no spikeline network"),
        (lambda path: shutil.copyfile(weights.get_shipped_path("flow"), path), "for 'flow', not 'initial'"),
        (lambda path: write_weights(path, {}, color=True), "cannot run: color"),
    ],
)
def test_identity_rejects_invalid_weights_file(tmp_path, create_file, message):
    create_file(path := tmp_path / "weights.safetensors")
    with pytest.raises(SpikelineError, match=message):
        Initial(weights=path).identity()


@pytest.mark.parametrize(
    ("corrupt_tensors", "message"),
    [
        (lambda tensors: tensors.pop("decoder.bias"), "lacks the tensor decoder.bias"),
        (lambda tensors: tensors.update(extra=torch.ones(1)), "unexpected tensor extra"),
        (lambda tensors: tensors.update({"decoder.bias": torch.ones(1)}), r"shape \(1,\), but .* \(32,\)"),
        (lambda tensors: tensors["decoder.bias"].fill_(torch.inf), "NaN or infinity"),
    ],
)
def test_setup_rejects_mismatched_or_nonfinite_tensors(tmp_path, corrupt_tensors, message):
    tensors = {name: tensor.clone() for name, tensor in load_file(SHIPPED_PATH).items()}
    corrupt_tensors(tensors)
    write_weights(
        path := tmp_path / "weights.safetensors",
        tensors,
        **weights.read_settings(SHIPPED_PATH, ClipSettings).model_dump(),
    )
    with pytest.raises(InputError, match=message):
        Initial(weights=path).setup("cpu")


def test_stage_builds_architecture_from_weights_file(tmp_path):
    torch.manual_seed(0)
    settings = ClipSettings(width=20, encoder_blocks=1, decoder_blocks=1)
    network = ClipNet(settings).half().float()
    weights.save_weights(network, settings, path := tmp_path / "small.safetensors")
    stage = Initial(weights=path, precision="float32")
    stage.setup("cpu")
    spikes, _ = make_moving_scene(41, 16, 24)
    intervals = Intervals(spikes.readouts, spikes)
    expected, _, _ = network(spikes.tensor("cpu")[None], intervals.rates("cpu")[None])
    actual = stage.run(range(20, 21), spikes=spikes, intervals=intervals)
    assert np.allclose(actual.numpy(), expected[0].detach().clamp(0, 1), atol=1e-4)
