"""What a user's stage gets from its worker."""

import sys

import numpy as np
import pytest

import spikeline
from spikeline.pipeline.report import RunFailedError
from tests.support.recordings import compute_reference_tfp, make_spikes, read_output, run_pipeline, write_dat


@spikeline.stage(inputs={"image": spikeline.IMAGE}, output=spikeline.IMAGE)
def exit_on_darkness(image):
    if not image.numpy().any():
        sys.exit(0)
    return image


def extend_tfp(stage, **entry):
    return {"extends": "tfp", "stages": {"own": {"type": stage, "inputs": {"image": "image"}} | entry}, "save": ["own"]}


def test_a_stage_that_calls_sys_exit_fails_only_its_recording(tmp_path, out):
    spikes = make_spikes(101)
    recordings = [write_dat(tmp_path / "dark.dat", spikes & False), write_dat(tmp_path / "lit.dat", spikes)]
    with pytest.raises(RunFailedError, match=r"dark: stage 'own' failed.*it called sys\.exit\(0\)") as raised:
        run_pipeline(extend_tfp(exit_on_darkness), recordings, out, insist=True)
    assert raised.value.report.failed.keys() == {"dark"}
    np.testing.assert_allclose(read_output(out, "own", "lit"), compute_reference_tfp(spikes), atol=1e-4)


THREAD_COUNT_STAGE = """
import os

import numpy as np
import torch

import spikeline


@spikeline.stage(inputs={"image": spikeline.IMAGE}, output=spikeline.IMAGE)
def count_threads(image):
    counts = np.zeros_like(image.numpy())
    counts[:, 0, :2] = torch.get_num_threads() / 100, int(os.environ["OMP_NUM_THREADS"]) / 100
    return counts
"""


def test_a_users_stage_gets_the_threads_that_it_requests_on_ray(clip, tmp_path, out):
    (file := tmp_path / "thread_count_stage.py").write_text(THREAD_COUNT_STAGE)
    run_pipeline(extend_tfp(f"{file}:count_threads", resources={"cpus": 2}), clip, out, executor="ray")
    np.testing.assert_allclose(read_output(out, "own")[:, 0, :2] * 100, 2, atol=0.01)
