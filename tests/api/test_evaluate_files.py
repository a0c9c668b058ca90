"""How `evaluate` pairs and decodes the image files of other methods."""

import numpy as np
import pytest
import torch
from PIL import Image

import spikeline
from spikeline import SpikelineError, evaluate
from spikeline.learning.evaluation.metrics import perceptual

GAIN = 0.5
INDEXED_NAMES = ["0.png", "1.png", "2.png"]


def simulate_truth(out, **options):
    spikeline.simulate("scene", out, size=(48, 32), length=81, light=GAIN, **options)
    return out


@pytest.fixture(scope="module")
def truth(tmp_path_factory):
    return simulate_truth(tmp_path_factory.mktemp("files") / "scene.zarr")


@pytest.fixture(scope="module")
def images(truth):
    return (spikeline.open_run(truth)["scene"]["true_image"].values / GAIN * 255).round().clip(0, 255).astype(np.uint8)


def write_images(directory, names, images):
    for name, image in zip(names, images, strict=True):
        (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(directory / name)
    return directory


def compute_psnr(subject, truth, **options):
    return evaluate(subject, truth, **options).rows[0].overall_means.get_means()["psnr"]


@pytest.mark.parametrize(
    "names",
    [
        [f"frame_{index:010}.png" for index in range(3)],
        [f"frame_{index:010}.png" for index in range(1, 4)],
        ["t0.25.png", "t0.50.png", "t1.00.png"],
        ["a.png", "b.png", "c.png"],
    ],
)
def test_sequence_is_paired_in_order(truth, images, tmp_path, names):
    (tmp_path / "old.png").mkdir()
    assert compute_psnr(write_images(tmp_path, names, images), truth) == compute_psnr(images, truth)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["1.png", "2.png", "preview.png"], "not one sequence, such as 2.png and preview.png"),
        (["flow_0000000040.png", "image_0000000020.png", "image_0000000040.png"], "not one sequence"),
        (["v1_0000000020.png", "v1_0000000040.png", "v2_0000000020.png"], "both named after read-out 20"),
        (["t0.25.png", "t0.5.png", "t0.75.png"], "order of t0.5.png and t0.25.png"),
        ([f"image_{readout:010}.png" for readout in (30, 50, 70)], "named after read-outs from 30 to 70"),
    ],
)
def test_files_that_cannot_be_paired_are_rejected(truth, images, tmp_path, names, message):
    with pytest.raises(SpikelineError, match=message):
        evaluate(write_images(tmp_path, names, images), truth)


@pytest.mark.parametrize("mode", ["P", "LA", "RGBA"])
def test_palette_and_opaque_alpha_keep_the_score(truth, images, tmp_path, mode):
    write_images(tmp_path, INDEXED_NAMES, [Image.fromarray(image).convert(mode) for image in images])
    assert compute_psnr(tmp_path, truth) == compute_psnr(images, truth)


def test_float_files_are_divided_by_white(truth, images, tmp_path):
    write_images(tmp_path, ["0.tif", "1.tif", "2.tif"], images.astype(np.float32))
    assert compute_psnr(tmp_path, truth, white=255) == pytest.approx(compute_psnr(images, truth))


def test_files_without_one_defined_image_are_rejected(truth, images, tmp_path):
    with pytest.raises(SpikelineError, match="has transparent pixels"):
        evaluate(write_images(tmp_path, INDEXED_NAMES, np.stack([images, images // 2], -1)), truth)
    (directory := tmp_path / "int32").mkdir()
    with pytest.raises(SpikelineError, match="integers outside 0 to 65535"):
        evaluate(write_images(directory, ["0.tif", "1.tif", "2.tif"], images.astype(np.int32) << 16), truth)
    spikeline.export(truth, "true_image", tmp_path / "stack.tif")
    with pytest.raises(SpikelineError, match="is a stack of 3 images"):
        evaluate(tmp_path / "stack.tif", truth)
    (tmp_path / "scene.dat").write_bytes(bytes(192))
    with pytest.raises(SpikelineError, match="is not a store, a directory of images"):
        evaluate(tmp_path / "scene.dat", truth)
    with pytest.raises(SpikelineError, match="not a Tensor"):
        evaluate(torch.from_numpy(images), truth)


def test_gray_images_are_rejected_for_a_color_truth(images, tmp_path):
    color_truth = simulate_truth(tmp_path / "scene.zarr", bayer="BGGR")
    for subject in (images, write_images(tmp_path, INDEXED_NAMES, images)):
        with pytest.raises(SpikelineError, match="is gray, but its ground truth is RGB"):
            evaluate(subject, color_truth)


def test_unlikely_scale_is_reported_without_a_true_image(monkeypatch):
    monkeypatch.setattr(perceptual, "_load_niqe", lambda: lambda image: image.mean())
    assert "has a maximum of 200;" in str(evaluate(np.full((8, 8), 200.0), perceptual="niqe"))
    assert "has a maximum of 0.00392;" in str(evaluate(np.ones((8, 8), np.uint8), perceptual="niqe"))
    assert "maximum" not in str(evaluate(np.full((8, 8), 200.0), perceptual="niqe", white=255))
