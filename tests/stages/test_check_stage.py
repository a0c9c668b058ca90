from pathlib import Path

import numpy as np
import pytest

from spikeline import IMAGE, SPIKES, Stage, check_stage, stage
from spikeline.stages.registry import BUILT_IN_STAGES, find_stage
from spikeline.stages.testing import StageCheckError
from tests.support import toy_stages

PARAMETERS = {"crop": {"left": 3, "width": 9, "height": 5}, "bin": {"images": 2}}


# `accurate_saliency` is checked in its own tests, with a backbone that needs no download.
@pytest.mark.parametrize("name", [name for name in BUILT_IN_STAGES if name != "accurate_saliency"])
def test_built_in_stages_pass(name, tmp_path):
    stage_class = find_stage(name, Path())
    params = PARAMETERS.get(name, {}) | ({"precision": "float32"} if "precision" in stage_class.model_fields else {})
    if name == "torch":
        import torch
        from safetensors.torch import save_file

        arguments = {"in_channels": 41, "out_channels": 1, "kernel_size": 1}
        save_file({"weight": torch.full((1, 41, 1, 1), 1 / 41), "bias": torch.zeros(1)}, tmp_path / "mean")
        params = {"module": "torch.nn:Conv2d", "arguments": arguments, "weights": tmp_path / "mean", "batch": 2}
    check_stage(stage_class(**params), length=201, tolerance=0.01 if name in ("flow", "saliency") else 1e-3)


@pytest.mark.parametrize(
    "valid_stage",
    [toy_stages.Chain(), toy_stages.Chain(backward=True), toy_stages.take_neighbor_maxima, toy_stages.split_outputs],
)
def test_valid_stages_pass(valid_stage):
    check_stage(valid_stage)


@stage(inputs={"image": IMAGE}, output=IMAGE)
def transpose_images(image):
    return image.numpy().swapaxes(1, 2)


@stage(inputs={"image": IMAGE}, output=IMAGE)
def subtract_chunk_mean(image):
    return image.numpy() - image.numpy().mean(0) + 0.5


@stage(inputs={"spikes": SPIKES}, output=IMAGE, clips=True, context={"spikes": (5, 5)})
def read_beyond_context(readouts, spikes):
    return np.stack([spikes.between(readout - 20, readout + 20).numpy().mean(0) for readout in readouts])


class StateOnInstance(Stage):
    inputs = {"image": IMAGE}
    output = IMAGE
    stateful = True

    def setup(self, device):
        self._peak = 0

    def run(self, readouts, image, state):
        peaks = np.maximum(np.maximum.accumulate(image.numpy()), self._peak)
        self._peak = peaks[-1]
        return peaks


@stage(inputs={"image": IMAGE}, output=IMAGE)
def convert_to_uint8(image):
    return (image.numpy() * 255).astype(np.uint8)


class ListInState(StateOnInstance):
    def run(self, readouts, image, state):
        state["names"] = [1]
        return image


@pytest.mark.parametrize(
    ("invalid_stage", "expected_message"),
    [
        (transpose_images, "violates its declaration: it returned the shape"),
        (subtract_chunk_mean, "^subtract_chunk_mean depends on the chunk size"),
        (read_beyond_context, "declares too little context"),
        (convert_to_uint8, "values are floats from 0 to 1"),
        (StateOnInstance, "keeps data outside `state`"),
        (ListInState, r"state\['names'\] must be a number"),
    ],
)
def test_invalid_stage_fails_with_a_diagnosis(invalid_stage, expected_message):
    with pytest.raises(StageCheckError, match=expected_message):
        check_stage(invalid_stage)
