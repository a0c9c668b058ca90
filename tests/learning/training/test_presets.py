"""Every published reconstruction preset trains, and the stages reproduce the trainer's forward pass."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import spikeline
from spikeline import simulate
from spikeline.errors import SpikelineError
from spikeline.learning.ssmt.batch import SSMTBatch, SSMTExample
from spikeline.learning.ssmt.unroll import unroll_networks
from spikeline.learning.training.config import BUILT_IN_CONFIGS, load_config
from spikeline.stages.data.spikes import Intervals
from spikeline.stages.learned.flow import Flow
from spikeline.stages.learned.initial import Initial
from spikeline.stages.learned.transfer import Transfer
from spikeline.stages.networks.settings import FlowSettings
from spikeline.stages.networks.ssmt.deformable import TAP_OFFSETS, DeformableConv
from tests.support.network_stages import pack_spikes
from tests.support.training import run_training

PRESETS = [name for name in BUILT_IN_CONFIGS.list_names() if name.startswith(("ssmt-published", "ssmt-table"))]
ALIASES = ["ssmt-table2-5", "ssmt-table3-e"]
STAGES = {"initial": Initial, "flow": Flow, "transfer": Transfer}
SPLICED_GRAPH = {
    "stages": {
        "spikes": {"type": "decode"},
        "intervals": {"type": "interval", "inputs": {"spikes": "spikes"}},
        "first": {"type": "initial", "inputs": {"spikes": "spikes", "intervals": "intervals"}},
        "initial": {"type": "initial", "inputs": {"spikes": "spikes", "intervals": "intervals"}},
        "spliced": {"type": "splice", "inputs": {"first": "first", "rest": "initial"}},
        "flow": {"type": "flow", "inputs": {"intervals": "intervals"}},
        "transfer": {"type": "transfer", "inputs": {"initial": "spliced", "flow": "flow", "intervals": "intervals"}},
    },
    "save": ["initial", "flow", "transfer"],
}


@pytest.fixture(scope="module")
def train_preset(tmp_path_factory, photos):
    """Return a cached function from a preset's name to its weights files, after two steps at width 8."""
    files_by_preset = {}

    def get_weights_files(name):
        if name not in files_by_preset:
            networks = load_config(name).networks
            width_overrides = [
                f"networks.{key}.settings.width=8" for key, network in networks.items() if network.start == "random"
            ]
            initial_files = {}
            if "transfer" in networks:
                initial_files = get_weights_files(
                    f"{name}-flow" if f"{name}-flow" in PRESETS else "ssmt-published-flow"
                )
            out, start_from = tmp_path_factory.mktemp(name), [file.parent for file in initial_files.values()]
            overrides = [*width_overrides, "steps=2", "validate_every=0", "options.batch=1", "optimiser.rate=0.003"]
            files_by_preset[name] = initial_files | run_training(name, out, photos, *overrides, start_from=start_from)
        return files_by_preset[name]

    return get_weights_files


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    store = tmp_path_factory.mktemp("recording")
    simulate("scene", str(store), size="24x16", length="101", speed=0.05)
    spikes = pack_spikes(spikeline.open_run(store)["scene"]["spikes"].values)
    return store, SSMTBatch.from_examples(
        [SSMTExample(Intervals(spikes.readouts, spikes), torch.zeros(1, 16, 24), None, 0.6, False)], "cpu"
    )


@pytest.mark.parametrize("name", sorted({*PRESETS} - {*ALIASES}))
def test_preset_trains_and_stages_match_training_forward_pass(tmp_path, train_preset, recording, name):
    files, (store, batch) = train_preset(name), recording
    settings = {f"{stage}.weights": str(file) for stage, file in files.items()}
    options = {"set": settings, "save": list(files), "precision": "float32", "chunk": 40, "executor": "local"}
    spikeline.run(SPLICED_GRAPH, [store], tmp_path / "out", **options)
    networks = {stage: STAGES[stage](weights=file).load_network() for stage, file in files.items()}
    with torch.no_grad():
        predictions = unroll_networks(networks | {"first": Initial().load_network()}, batch, {}, batch.is_continuation)
    for stage, array in spikeline.open_run(tmp_path / "out")["scene"].items():
        if stage == "flow":
            expected = predictions.flow[0].permute(0, 2, 3, 1)
        else:
            expected = (predictions.image if stage == "transfer" else predictions.initial)[0, :, 0].clamp(0, 1)
        assert expected.std() > 1e-3
        np.testing.assert_allclose(array.values, expected, atol=2e-4, rtol=5e-3)


@pytest.mark.parametrize("name", ALIASES)
def test_alias_presets_equal_the_published_config(name):
    assert load_config(name) == load_config("ssmt-published")


def test_second_phase_trains_only_the_flow_head_of_raft(train_preset):
    before, after = (load_file(train_preset(name)["flow"]) for name in ("ssmt-published-flow", "ssmt-published"))
    assert {key.split(".")[0] for key in before if not torch.equal(before[key], after[key])} == {"step"}


def test_second_phase_rejects_missing_or_mismatched_weights(tmp_path, photos, train_preset):
    with pytest.raises(SpikelineError, match="motion_memory"):
        run_training("ssmt-table3-a", tmp_path, photos, start_from=[train_preset("ssmt-published-flow")["flow"].parent])
    with pytest.raises(SpikelineError, match="`start_from`"):
        run_training("ssmt-published", tmp_path, photos)


def test_published_flow_network_has_raft_parameter_count():
    with torch.device("meta"):
        network = Flow().build(FlowSettings(**load_config("ssmt-published-flow").networks["flow"].settings))
    extra_stem_weights = 2 * 64 * 7 * 7 * (41 - 3)
    assert sum(weight.numel() for weight in network.parameters()) - extra_stem_weights == pytest.approx(5.3e6, rel=0.01)


def test_deformable_convolution_with_constant_offsets_equals_shifted_convolution():
    torch.manual_seed(0)
    conv, x = DeformableConv(4), torch.randn(1, 4, 9, 9)
    kernel = torch.stack([tap.weight[..., 0, 0] for tap in conv.taps], -1).view(4, 4, 3, 3)
    offsets = torch.tensor([2.0, 0.0]).view(1, 1, 2, 1, 1).expand(1, len(TAP_OFFSETS), 2, 9, 9)
    deformed = conv(x, offsets, torch.full((1, len(TAP_OFFSETS), 1, 9, 9), 0.5))
    torch.testing.assert_close(deformed[..., 1:-1, 1:-3], torch.conv2d(x / 2, kernel)[..., 2:])
