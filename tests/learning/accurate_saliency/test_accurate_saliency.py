"""The `accurate_saliency` stage and task, with a tiny random backbone. `test_reference_outputs` runs the real one."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import spikeline
from spikeline.core.series import FLOW, IMAGE
from spikeline.errors import InputError, OutputExistsError, ResourceError, SpikelineError, StaleOutputError
from spikeline.learning.accurate_saliency import labeling
from spikeline.learning.accurate_saliency.augmentation import augment_batch
from spikeline.learning.accurate_saliency.examples import EncodedBatch
from spikeline.learning.datasets.image_mask_pairs import find_image_mask_pairs
from spikeline.learning.training.config import load_config
from spikeline.learning.training.launch import train
from spikeline.stages.data.frames import Frames
from spikeline.stages.learned.accurate_saliency import AccurateSaliency
from spikeline.stages.networks.accurate_saliency.backbone import load_backbone, normalize_exposure
from spikeline.stages.networks.accurate_saliency.decoder import compute_motion_features
from spikeline.storage.filesystem.location import Location
from tests.support.recordings import read_output, run_pipeline
from tests.support.saliency_pairs import write_disc_pairs


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    config = Dinov2Config(hidden_size=8, num_hidden_layers=2, num_attention_heads=2, image_size=28)
    Dinov2Model(config).save_pretrained(directory := tmp_path_factory.mktemp("backbone"))
    return directory


@pytest.fixture
def backbone_copy(backbone, tmp_path):
    return shutil.copytree(backbone, tmp_path / "backbone")


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return write_disc_pairs(tmp_path_factory.mktemp("pairs"), 20)


def train_decoder(output_directory, pairs, backbone, step_count, **options):
    overrides = {
        "steps": step_count,
        "precision": "float32",
        "optimiser": {"rate": 0.01, "warmup": 2},
        "networks.accurate_saliency.settings": {"size": 56, "width": 24, "blocks": 1},
        "options": {"backbone": str(backbone), "batch": 4, "scenes": 40, "validation_scenes": 2},
    }
    config = load_config("saliency-accurate", overrides)
    files = train(config, output_directory, data=pairs, device="cpu", thread_count=1, log=lambda _: None, **options)
    return files["accurate_saliency"]


@pytest.fixture(scope="module")
def weights(tmp_path_factory, pairs, backbone):
    return train_decoder(tmp_path_factory.mktemp("run"), pairs, backbone, 40)


@pytest.fixture
def stage(weights, backbone):
    return AccurateSaliency(weights=weights, backbone=backbone, precision="float32")


def edit_config(directory, **fields):
    file = directory / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def test_training_learns_discs_and_empty_scenes(weights):
    scores = json.loads(weights.with_name("validation.json").read_text())
    assert scores["still/s_measure"] > 0.7
    assert scores["empty/marked"] < 0.1


def test_training_resumes_bit_exactly(tmp_path, pairs, backbone):
    expected_file = train_decoder(tmp_path / "uninterrupted", pairs, backbone, 2)
    files = [train_decoder(tmp_path / "resumed", pairs, backbone, 2, stop=stop) for stop in (1, 2)]
    assert files[-1].read_bytes() == expected_file.read_bytes()


def test_stage_passes_check_stage(stage):
    spikeline.check_stage(stage, length=141)


def test_stage_gives_the_decoder_the_flow_in_frame_sides(stage):
    stage.setup("cpu")
    readouts, decoder_inputs = range(1), []
    stage._network.register_forward_pre_hook(lambda _, inputs: decoder_inputs.extend(inputs))
    flow = Frames.quantise(readouts, np.full((1, 40, 80, 2), (4, -8)), FLOW)
    assert stage.run(readouts, Frames.quantise(readouts, np.zeros((1, 40, 80)), IMAGE), flow).shape == (40, 80)
    assert decoder_inputs[2].mean((0, 2, 3)).tolist() == pytest.approx([4 / 80, -8 / 40])


def test_stride_does_not_change_a_map(spikes, weights, backbone):
    parameters = {"saliency.weights": str(weights), "saliency.backbone": str(backbone)}
    strided, expected = (
        spikeline.compute(
            "saliency-accurate", spikes[:91], stride=stride, set=parameters, executor="local", precision="float32"
        )["saliency"].values
        for stride in (10, 20)
    )
    np.testing.assert_allclose(strided[::2], expected, atol=1e-4)


def test_fingerprint_depends_on_the_backbone_files_but_not_their_path(clip, out, weights, backbone, backbone_copy):
    def run_graph(directory):
        parameters = {"saliency.weights": str(weights), "saliency.backbone": str(directory)}
        run_pipeline("saliency-accurate", clip, out, set=parameters)

    run_graph(backbone)
    assert read_output(out, "saliency").shape == read_output(out, "image").shape
    run_graph(backbone_copy)
    edit_config(backbone_copy, layer_norm_eps=0.1)
    with pytest.raises(StaleOutputError):
        run_graph(backbone_copy)


def test_backbone_that_the_decoder_was_not_trained_on_is_refused(backbone):
    with pytest.raises(InputError, match=r"not the backbone that .* was trained on"):
        AccurateSaliency(backbone=backbone).identity()


def test_pickled_backbone_is_refused(backbone_copy):
    (backbone_copy / "model.safetensors").rename(backbone_copy / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"has no model\.safetensors"):
        AccurateSaliency(backbone=backbone_copy).identity()


def test_config_cannot_select_code_or_another_weights_file(backbone_copy):
    edit_config(backbone_copy, attn_implementation="no-such-implementation", transformers_weights="other.safetensors")
    assert load_backbone(backbone_copy).config._attn_implementation == "sdpa"


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_truncated_backbone_file_is_refused(backbone_copy, name):
    (backbone_copy / name).write_bytes((backbone_copy / name).read_bytes()[:100])
    with pytest.raises(InputError, match="does not hold a DINOv2 model"):
        load_backbone(backbone_copy)


def test_backbone_with_a_missing_tensor_is_refused(backbone_copy):
    tensors = load_file(backbone_copy / "model.safetensors")
    del tensors["layernorm.weight"]
    save_file(tensors, backbone_copy / "partial")
    (backbone_copy / "partial").replace(backbone_copy / "model.safetensors")
    with pytest.raises(InputError, match=r"lacks the tensor layernorm\.weight"):
        load_backbone(backbone_copy)


def test_missing_extra_is_named_before_anything_is_written(monkeypatch, clip, out):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(SpikelineError, match=r"install spikeline\[saliency\]"):
        run_pipeline("saliency-accurate", clip, out)
    assert not out.exists()


def test_failed_download_names_the_backbone_parameter(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(ResourceError, match=r"cannot download .* the parameter `backbone`"):
        AccurateSaliency().identity()


def test_exposure_normalization_ignores_the_light_level_and_keeps_low_contrast():
    images = 0.5 + 0.02 * torch.rand(1, 1, 20, 20)
    torch.testing.assert_close(normalize_exposure(images / 50), normalize_exposure(images))
    assert normalize_exposure(images).min() > 0.95
    assert not normalize_exposure(0 * images).any()


def test_motion_features_remove_a_zoom_behind_an_object_that_fills_most_of_the_frame():
    y, x = torch.meshgrid(*[torch.linspace(-1, 1, 32)] * 2, indexing="ij")
    is_object = torch.maximum(x.abs(), y.abs()) < 0.8
    flow = torch.where(is_object, -0.05, torch.stack([0.02 + 0.005 * x, 0.005 * y]))
    relative_speeds = compute_motion_features(flow[None], 10 * is_object[None, None] - 5.0)[0, 0]
    assert relative_speeds[~is_object].max() < 0.1
    assert relative_speeds[is_object].min() > 2.5


def test_augmentation_mirrors_tokens_with_their_masks():
    masks = torch.eye(4).expand(2, 1, 4, 4)
    tokens = torch.cat([torch.ones(2, 1), masks.flatten(1)], 1)[..., None].expand(-1, -1, 32)
    batch = augment_batch(EncodedBatch(tokens, masks, torch.zeros(2, 2, 2, 2), masks))
    assert torch.equal(batch.masks[:, 0], torch.stack([torch.eye(4).flip(1), torch.eye(4)]))
    assert torch.equal(batch.tokens[:, 1:].any(2), batch.masks.flatten(1) > 0)
    assert torch.equal(batch.images, batch.masks)


def test_labeling_writes_confident_pairs_that_training_reads(monkeypatch, tmp_path, stage, pairs):
    image_file = Location.from_path(pairs / "images/0.png")
    monkeypatch.setattr(labeling, "MAX_UNCERTAINTY", 0)
    assert labeling.label_images(image_file, tmp_path / "labels", stage) == 0
    monkeypatch.setattr(labeling, "MAX_UNCERTAINTY", 0.5)
    assert labeling.label_images(image_file, tmp_path / "labels", stage) == 2
    image, mask = find_image_mask_pairs(Location.from_path(tmp_path / "labels"))[0]()
    assert image[mask > 0].mean() > image[mask == 0].mean() + 0.2
    with pytest.raises(OutputExistsError):
        labeling.label_images(image_file, tmp_path / "labels", stage)
