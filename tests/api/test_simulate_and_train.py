import json

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import spikeline
from spikeline.cli.main import app
from spikeline.pipeline.executors import cgroups

SIZE = (24, 16)
TRAINING_OVERRIDES = {
    "steps": 2,
    "precision": "float32",
    "validate_every": 0,
    "optimiser.rate": 1e-5,
    "options": {"batch": 1, "size": 16, "clips": 2, "validation_scenes": 1, "validation_size": 16},
    "networks.flow.settings": {"width": 8},
}


def test_simulate_returns_its_outputs_and_matches_the_command(tmp_path):
    in_file = spikeline.simulate("scene", tmp_path / "a.dat", size=SIZE, length=61, seed=3)
    in_store = spikeline.simulate("scene", tmp_path / "b.zarr", size=SIZE, length="61ms", rate=1000, seed=3, name="b")
    spikes = spikeline.open_recording(in_file.spikes, size=SIZE)
    assert spikes.shape == (in_file.readout_count, 16, 24) == (61, 16, 24)
    np.testing.assert_array_equal(spikeline.open_recording(in_store.spikes), spikes)
    for result in (in_file, in_store):
        assert sorted(spikeline.open_run(result.store)[result.recording]) == sorted(result.outputs)
    content = (tmp_path / "a.dat").read_bytes()
    arguments = f"simulate scene --size 24x16 --length 61 --seed 3 --overwrite --out {in_file.spikes}".split()
    assert CliRunner().invoke(app, arguments).stdout == f"{in_file!r}\n"
    assert (tmp_path / "a.dat").read_bytes() == content


def test_simulation_larger_than_the_cgroup_limit_is_rejected(out, monkeypatch):
    monkeypatch.setattr(cgroups, "get_memory_limit", lambda: 10**8)
    with pytest.raises(spikeline.ResourceError, match="cgroup"):
        spikeline.simulate("scene", out, size=(2000, 2000), length=41)


def test_training_started_in_python_is_resumed_by_the_command(tmp_path):
    out, lines = tmp_path / "run", []
    (data := tmp_path / "photos").mkdir()
    for seed in range(3):
        Image.fromarray(np.random.default_rng(seed).integers(0, 256, (64, 64), np.uint8)).save(data / f"{seed}.png")
    options = {"data": data, "set": TRAINING_OVERRIDES, "device": "cpu", "threads": 1}
    files = spikeline.train("ssmt-flow-small", str(out), **options, stop=1, log=lines.append)
    assert files == {"flow": out / "flow.safetensors"}
    assert json.loads((out / "training.json").read_text())["optimiser"]["rate"] == 1e-5
    assert lines
    weights = files["flow"].read_bytes()
    overrides = [f"--set={key}={json.dumps(value)}" for key, value in TRAINING_OVERRIDES.items()]
    arguments = f"train ssmt-flow-small --out {out} --data {data} --device cpu --threads 1".split()
    result = CliRunner().invoke(app, [*arguments, *overrides])
    assert result.stdout.endswith(f"wrote {files['flow']}\n")
    assert files["flow"].read_bytes() != weights


@pytest.mark.parametrize("options", [{"processes": 0}, {"threads": -1}, {"stop": 1.5}, {"device": "gpu"}])
def test_invalid_training_options_are_rejected(options, out):
    with pytest.raises(spikeline.ParameterError, match=next(iter(options))):
        spikeline.train("ssmt", out, **options)
    assert not out.exists()
