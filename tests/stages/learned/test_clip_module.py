import os

import numpy as np
import pytest
import torch
from torch.utils.serialization import config as serialization_config

import spikeline
from spikeline import ClipModule, SpikelineError

SPIKES = np.random.default_rng(0).integers(2, size=(121, 8, 16), dtype=np.uint8)


def build_params(weights, clip_length=41, **params):
    arguments = {"in_channels": clip_length, "out_channels": 1, "kernel_size": 1, "bias": False}
    return {
        "module": "torch.nn:Conv2d",
        "arguments": arguments,
        "weights": weights,
        "clip_length": clip_length,
    } | params


def build_ramp(clip_length=41):
    ramp = torch.arange(1.0, clip_length + 1)
    return (ramp / ramp.sum()).view(1, -1, 1, 1)


def compute_images(params, **options):
    stage = {"type": "torch", "inputs": {"spikes": "spikes"}, "params": params}
    graph = {"stages": {"spikes": {"type": "decode"}, "image": stage}, "save": ["image"]}
    return spikeline.compute(graph, SPIKES, device="cpu", executor="local", **options)["image"]


@pytest.mark.parametrize(
    ("clip_length", "options"),
    [(41, {}), (10, {"chunk": 40}), (61, {"chunk": 40}), (61, {"stride": 50}), (61, {"stride": 10})],
)
def test_clip_is_centered_on_its_image_and_mirrored_at_the_ends(tmp_path, clip_length, options):
    torch.save({"weight": build_ramp(clip_length)}, tmp_path / "a.pth")
    images = compute_images(build_params(tmp_path / "a.pth", clip_length, batch=2), **options)
    assert images.readout[0] == 20
    mirrored = np.pad(SPIKES, [(clip_length // 2, clip_length), (0, 0), (0, 0)], "reflect")
    clips = np.stack([mirrored[readout : readout + clip_length] for readout in images.readout.values])
    np.testing.assert_allclose(images.values, (clips * build_ramp(clip_length).numpy()).sum(1), atol=2e-5)


def test_precision_option_applies_to_the_module(tmp_path):
    torch.save({"epoch": 3, "state_dict": {"module.weight": build_ramp()}}, tmp_path / "a.pt")
    exact, rounded = (compute_images(build_params(tmp_path / "a.pt"), precision=name) for name in (None, "bfloat16"))
    assert 1e-4 < np.abs(exact - rounded).max() < 1e-2


def test_default_clip_length_and_precision_leave_the_fingerprint_unchanged(tmp_path):
    (tmp_path / "a.pth").touch()
    names = {"module", "arguments", "weights", "scale", "multiple", "batch", "(module)"}
    assert ClipModule(**build_params(tmp_path / "a.pth")).identity().keys() == names
    changed = ClipModule(**build_params(tmp_path / "a.pth", 61, precision="auto"))
    assert changed.identity().keys() == names | {"clip_length", "precision"}


class CreatesDirectory:
    def __reduce__(self):
        return os.mkdir, ("created",)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ({"weight": CreatesDirectory()}, {}, "objects other than tensors"),
        ({"weight": build_ramp()}, {"_use_new_zipfile_serialization": False}, "not in the format of torch 1.6"),
        ([build_ramp()], {}, "is not a state dict"),
        ({"weight": build_ramp(61)}, {}, "does not fit the module"),
        ({}, {}, "does not fit the module"),
    ],
)
def test_unusable_weights_are_rejected_without_running_code(tmp_path, monkeypatch, content, options, message):
    monkeypatch.chdir(tmp_path)
    torch.save(content, "a.pth", **options)
    with pytest.raises(SpikelineError, match=message):
        ClipModule(**build_params(tmp_path / "a.pth")).setup("cpu")
    assert os.listdir() == ["a.pth"]


@pytest.mark.parametrize("name", ["a.pth.tar", "a.ckpt"])
@pytest.mark.parametrize("has_checksums", [True, False])
def test_checkpoint_is_loaded_under_its_usual_suffixes(tmp_path, name, has_checksums):
    with serialization_config.patch({"save.compute_crc32": has_checksums}):
        torch.save({"state_dict": {"weight": build_ramp()}}, tmp_path / name)
    assert ClipModule(**build_params(tmp_path / name)).setup("cpu") == {"precision": "float32"}


def test_flipped_bit_in_the_weights_is_rejected(tmp_path):
    torch.save({"weight": build_ramp()}, tmp_path / "a.pth")
    data = bytearray((tmp_path / "a.pth").read_bytes())
    data[data.index(build_ramp().numpy().tobytes()) + 3] ^= 2
    (tmp_path / "a.pth").write_bytes(data)
    with pytest.raises(SpikelineError, match="is damaged"):
        ClipModule(**build_params(tmp_path / "a.pth")).setup("cpu")


def test_output_that_is_larger_than_the_frame_is_not_cropped(tmp_path):
    torch.save({"weight": build_ramp()}, tmp_path / "a.pth")
    params = build_params(tmp_path / "a.pth")
    np.testing.assert_array_equal(compute_images(params | {"multiple": 5}), compute_images(params))
    params["arguments"]["padding"] = 4
    with pytest.raises(SpikelineError, match=r"returned the shape \(1, 1, 16, 24\) for clips of shape"):
        compute_images(params)


def test_module_without_a_colon_gets_the_syntax(tmp_path):
    (tmp_path / "a.pth").touch()
    with pytest.raises(SpikelineError, match=r"package\.module:Class"):
        ClipModule(**build_params(tmp_path / "a.pth", module="torch.nn.Conv2d")).identity()


def test_output_from_0_to_255_is_rejected_until_it_is_scaled(tmp_path):
    torch.save({"weight": 255 * build_ramp()}, tmp_path / "a.pth")
    with pytest.raises(SpikelineError, match="lower `scale`"):
        compute_images(build_params(tmp_path / "a.pth"))
    assert compute_images(build_params(tmp_path / "a.pth", scale=1 / 255)).mean() == pytest.approx(0.5, abs=0.02)


def test_identity_covers_the_whole_package_of_the_module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("models/net.py", "layers/blocks.py"):
        (tmp_path / "outside_package" / name).parent.mkdir(parents=True)
        (tmp_path / "outside_package" / name).touch()
    (tmp_path / "a.pth").touch()
    stage = ClipModule(**build_params(tmp_path / "a.pth", module="outside_package.models.net:Net"))
    identity = stage.identity()
    (tmp_path / "outside_package/layers/blocks.py").write_text("WIDTH = 2")
    assert stage.identity() != identity
