import importlib
import sysconfig
from types import ModuleType

import numpy as np

from spikeline.stages.plugins.importer import is_user_module
from tests.support.recordings import compute_reference_tfp, read_output, run_pipeline

STAGE_SOURCE = """
from __future__ import annotations
from pathlib import Path
from spikeline import IMAGE, stage
from {helper} import OFFSET

def factor():
    return 0.5

BIASES = []

@BIASES.append
def bias():
    return 0.000

@stage(inputs={{"image": IMAGE}}, output=IMAGE)
def dim(image):
    return image.numpy() * factor()

@stage(inputs={{"image": IMAGE}}, output=IMAGE)
def lift(image, extras: list[Path]):
    return image.numpy() + OFFSET + float(extras[0].read_text()) + BIASES[0]() + 0.0
"""


def test_editing_a_stage_recomputes_only_its_outputs(clip, out, spikes, tmp_path):
    source_file, offset_file = tmp_path / "mine.py", tmp_path / "extra.txt"
    source_file.write_text(STAGE_SOURCE.format(helper="first_helper"))
    (tmp_path / "first_helper.py").write_text("OFFSET = 0.125")
    offset_file.write_text("0")
    (tmp_path / "g.yaml").write_text("""
extends: tfp
stages:
  dim: {type: ./mine.py:dim, inputs: {image: image}}
  lift: {type: ./mine.py:lift, inputs: {image: image}, params: {extras: [extra.txt]}}
save: [image, dim, lift]
""")

    def edit_and_rerun(file, old, new):
        file.write_text(file.read_text().replace(old, new))
        return set(run_pipeline(tmp_path / "g.yaml", clip, out, overwrite=True).written.get("clip", ()))

    assert edit_and_rerun(source_file, "", "") == {"image", "dim", "lift"}
    assert edit_and_rerun(source_file, "def factor():", "def factor():  # a comment") == set()
    assert edit_and_rerun(source_file, "0.5", "0.25") == {"dim"}
    assert edit_and_rerun(source_file, "+ 0.0", "+ 0.01") == {"lift"}
    assert edit_and_rerun(offset_file, "0", "0.02") == {"lift"}
    assert "lift" in edit_and_rerun(source_file, "0.000", "0.04")
    assert "lift" in edit_and_rerun(tmp_path / "first_helper.py", "0.125", "0.250")
    np.testing.assert_allclose(read_output(out, "dim"), compute_reference_tfp(spikes) / 4, atol=2e-5)
    np.testing.assert_allclose(read_output(out, "lift"), compute_reference_tfp(spikes) + 0.32, atol=2e-5)


def test_user_module_is_recognized_regardless_of_directory_name(tmp_path):
    module = ModuleType("mine")
    module.__file__ = str(tmp_path / "my-packages" / "mine.py")
    assert is_user_module(module)
    module.__file__ = f"{sysconfig.get_path('purelib')}/mine.py"
    assert not any(map(is_user_module, [module, np, importlib]))
