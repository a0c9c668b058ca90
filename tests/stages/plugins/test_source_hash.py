"""Which changes to a user-defined stage make its output stale."""

import ast
import os
import subprocess
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

from spikeline import SpikelineError
from spikeline.stages.plugins.source_hash import get_code_identity
from spikeline.stages.registry import find_stage
from tests.support.recordings import compute_reference_tfp, make_spikes, read_output, run_pipeline, write_dat

HEADER = """
import functools, time
from math import pi
from pathlib import Path
import numpy as np
from spikeline import IMAGE, Stage, stage
def load(): return np.load(Path(__file__).with_name("gain.npy"))
STARTED = time.time()
"""
FUNCTION_STAGE = """
@stage(inputs={{"image": IMAGE}}, output=IMAGE)
def scale(image):
    return image.numpy() * {}
"""
CLASS_STAGE = """
class scale(Stage):
    inputs = {{"image": IMAGE}}
    output = IMAGE
    {}
    def run(self, readouts, image):
        return image.numpy() * self._gain
"""
LOADING_STAGES = {
    "array": "GAIN = load()" + FUNCTION_STAGE.format("GAIN"),
    "number": "GAIN = float(load())" + FUNCTION_STAGE.format("GAIN"),
    "filled literal": "TABLE = {}\nTABLE['a'] = load()" + FUNCTION_STAGE.format("TABLE['a']"),
    "global": "GAIN = 1\ndef init():\n  global GAIN\n  GAIN = load()\ninit()" + FUNCTION_STAGE.format("GAIN"),
    "default": "def get(gain=load()): return gain" + FUNCTION_STAGE.format("get()"),
    "closure": "get = (lambda gain: lambda: gain)(load())" + FUNCTION_STAGE.format("get()"),
    "partial": "get = functools.partial(np.abs, load())" + FUNCTION_STAGE.format("get()"),
    "wrapper": "GAIN = load()\n@functools.cache\ndef get(): return GAIN" + FUNCTION_STAGE.format("get()"),
    "instance": "class Box: pass\nBOX = Box()\nBOX.gain = load()" + FUNCTION_STAGE.format("BOX.gain"),
    "module": "import gain_module" + FUNCTION_STAGE.format("gain_module.GAIN"),
    "path": "FILE = Path(__file__).with_name('gain.npy')" + FUNCTION_STAGE.format("np.load(FILE)"),
    "attribute": CLASS_STAGE.format("_gain = load()"),
    "network": "import torch\nNET = torch.nn.PReLU(init=float(load()))" + FUNCTION_STAGE.format("NET.weight.item()"),
}


def write_stage(directory, source, gain=0.5):
    np.save(directory / "gain.npy", gain)
    (directory / "mine.py").write_text(HEADER + source)
    (directory / "gain_module.py").write_text(HEADER + "GAIN = load()")


def get_identity(directory):
    return get_code_identity(find_stage("mine.py:scale", directory))


def make_graph(stage_type):
    return {
        "extends": "tfp",
        "stages": {"scaled": {"type": stage_type, "inputs": {"image": "image"}}},
        "save": ["scaled"],
    }


@pytest.mark.parametrize("source", LOADING_STAGES.values(), ids=LOADING_STAGES)
def test_value_loaded_at_import_is_part_of_the_identity(tmp_path, source):
    write_stage(tmp_path, source)
    identity = get_identity(tmp_path)
    assert get_identity(tmp_path) == identity
    np.save(tmp_path / "gain.npy", 0.25)
    assert get_identity(tmp_path) != identity


def test_changed_value_makes_the_output_stale(tmp_path):
    write_stage(tmp_path, LOADING_STAGES["array"])
    spikes = make_spikes(61)
    arguments = make_graph(f"{tmp_path}/mine.py:scale"), write_dat(tmp_path / "clip.dat", spikes), tmp_path / "out"
    run_pipeline(*arguments)
    assert not run_pipeline(*arguments).written
    np.save(tmp_path / "gain.npy", 0.25)
    with pytest.raises(SpikelineError, match="overwrite"):
        run_pipeline(*arguments)
    run_pipeline(*arguments, overwrite=True)
    np.testing.assert_allclose(read_output(tmp_path / "out", "scaled"), compute_reference_tfp(spikes) / 4, atol=2e-5)


def test_identity_is_the_same_in_another_process(tmp_path):
    write_stage(tmp_path, "TABLE = {frozenset('abcdef'): load(), 'get': load}" + FUNCTION_STAGE.format("len(TABLE)"))
    script = f"import pathlib, {__name__} as tests; print(tests.get_identity(pathlib.Path({str(tmp_path)!r})))"
    environment = os.environ | {"PYTHONHASHSEED": "1", "PYTHONPATH": str(Path(__file__).parents[3])}
    stdout = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert stdout.strip() == get_identity(tmp_path)


CONSTANT_STAGES = [
    "RADIUS, SIZE = 2, (3, 4)\nWIDTH = 2 * RADIUS + 1\nCACHE = {}\n"
    "def get(factor=-0.5): return CACHE.setdefault('a', factor * WIDTH * pi * SIZE[0])"
    + FUNCTION_STAGE.format("get()"),
    CLASS_STAGE.format("_gain = 0.5\n    _table: dict\n    limit: int = 3"),
]


@pytest.mark.parametrize(
    ("source", "expected"),
    list(zip(CONSTANT_STAGES, ["060bc5c7943ab1cb6c55cc465de2a167", "167e669d840da1c37c314e2abc5657ed"], strict=True)),
)
def test_stage_with_only_constants_keeps_its_stored_identity(tmp_path, source, expected):
    """The expected digests are those of release 0.2.0."""
    write_stage(tmp_path, source)
    stage = find_stage("mine.py:scale", tmp_path)
    assert get_code_identity(stage) == f"scale {expected}"
    stage().setup("cpu")
    (getattr(stage, "function", None) or (lambda image: stage().run(range(1), image)))(SimpleNamespace(numpy=lambda: 1))
    assert get_code_identity(stage) == f"scale {expected}"


def test_value_that_cannot_be_hashed_is_never_up_to_date(tmp_path, caplog):
    write_stage(tmp_path, "GAINS = (gain for gain in [1])" + FUNCTION_STAGE.format("next(GAINS)"))
    assert get_identity(tmp_path) != get_identity(tmp_path)
    assert "GAINS, which holds a generator" in caplog.text


@pytest.fixture
def run_cell(monkeypatch):
    """Return a function that runs code as IPython does: one statement at a time, in a `__main__` without a file."""
    notebook = ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    cells = []

    def run_source(source):
        cells.append(source)
        for statement in ast.parse("\n" * len(cells) + source).body:
            exec(compile(ast.Module([statement], []), f"<cell {len(cells)}>", "exec"), vars(notebook))
        return vars(notebook).get("scale")

    run_source("import numpy as np\nfrom spikeline import IMAGE, SALIENCY, Stage, stage")
    return run_source


@pytest.mark.parametrize(
    "cell", [FUNCTION_STAGE.format("get() * 0.5"), CLASS_STAGE.format("_gain = 0.5").replace("self.", "get() * self.")]
)
def test_notebook_stage_is_reused_until_it_changes(run_cell, tmp_path, cell):
    run_cell("GAIN = np.ones(1)\ndef get(): return GAIN")
    paths = write_dat(tmp_path / "clip.dat", make_spikes(61)), tmp_path / "out"
    assert run_pipeline(make_graph(run_cell(cell)), *paths).written
    run_cell("UNRELATED = 1")
    assert not run_pipeline(make_graph(run_cell(cell)), *paths).written
    identities = [get_code_identity(run_cell(cell))]
    for change in (
        cell.replace("0.5", "0.25"),
        cell.replace("* get()", "+ get()"),
        cell.replace("output=IMAGE", "output=SALIENCY").replace("output = IMAGE", "output = SALIENCY"),
        "GAIN[0] = 0.5",
        "def get(): return -GAIN",
    ):
        identities.append(get_code_identity(run_cell(change)))
    assert len(set(identities)) == len(identities)


def test_notebook_stage_with_dynamic_lookup_is_never_up_to_date(run_cell):
    stage = run_cell(FUNCTION_STAGE.format("globals()['GAIN']"))
    assert get_code_identity(stage) != get_code_identity(stage)


def test_stage_file_that_exits_on_import_is_an_error(tmp_path):
    write_stage(tmp_path, "raise SystemExit(0)")
    with pytest.raises(SpikelineError, match=r"(?s)cannot load mine\.py.*SystemExit"):
        get_identity(tmp_path)
