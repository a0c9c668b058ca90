"""The Ray that a run starts for itself."""

import contextlib
import importlib
import ipaddress
import os
import secrets
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
import yaml

from spikeline import RunFailedError
from spikeline.core.events import ProgressEvent
from tests.support.recordings import compute_reference_tfp, make_spikes, read_output, run_pipeline, write_dat
from tests.support.services import PROCESS_MARKER_VARIABLE, find_marked_processes, kill_processes, wait_until
from tests.support.toy_graphs import quantize_images
from tests.support.toy_stages import build_graph, compute_reference_chain


@pytest.fixture
def marker(monkeypatch):
    monkeypatch.setenv(PROCESS_MARKER_VARIABLE, marker := secrets.token_hex(8))
    yield marker
    kill_processes(find_marked_processes(marker))


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_private_cluster_uses_loopback_and_a_token_with_one_actor_per_stage(marker, clip, tmp_path):
    """Fails if a release of Ray listens more widely, or starts its API server some other way."""
    addresses, commands, tokens = set(), set(), set()

    def inspect_processes(event):
        for process in find_marked_processes(marker) if isinstance(event, ProgressEvent) else ():
            with contextlib.suppress(psutil.NoSuchProcess):
                sockets = process.net_connections()
                addresses.update(end.ip for socket in sockets for end in (socket.laddr, socket.raddr) if end)
                commands.add(" ".join(process.cmdline()))
                if "gcs_server" in process.name():
                    tokens.add((process.environ()["RAY_AUTH_MODE"], len(process.environ()["RAY_AUTH_TOKEN"])))

    run_pipeline("full", clip, tmp_path / "local", precision="float32")
    importlib.import_module("ray")  # which sets variables of its own
    before = dict(os.environ)
    overrides = {
        f"{name}.resources.replicas": 1 for name in ("spikes", "intervals", "initial", "flow", "image", "saliency")
    }
    report = run_pipeline(
        "full",
        clip,
        tmp_path / "ray",
        precision="float32",
        chunk=30,
        set=overrides,
        executor="ray",
        listener=inspect_processes,
    )
    assert (len(report.workers), find_marked_processes(marker), dict(os.environ)) == (6, [], before)
    assert addresses
    assert all(map(is_loopback, addresses))
    assert tokens == {("token", 64)}
    assert not [line for line in commands if "dashboard/dashboard.py" in line]

    def compute_difference(name):
        return np.abs(read_output(tmp_path / "ray", name) - read_output(tmp_path / "local", name))

    assert np.square(compute_difference("image")).mean() < 1e-6  # 60 dB
    assert compute_difference("flow").mean() < 0.01
    assert compute_difference("saliency").mean() < 0.01


def test_a_recording_that_kills_its_actors_fails_alone(marker, clip, spikes, tmp_path, out):
    white_clip = write_dat(tmp_path / "glare.dat", np.ones_like(spikes))
    with pytest.raises(RunFailedError, match=r"glare: a worker died.*4 times without progress") as caught:
        run_pipeline(
            build_graph(["image"], image=("kill_worker_on_white", "tfp")),
            [white_clip, clip],
            out,
            executor="ray",
            listener=lambda _: None,
        )
    assert (list(caught.value.report.written), find_marked_processes(marker)) == (["clip"], [])
    np.testing.assert_allclose(read_output(out, "image"), compute_reference_tfp(spikes), atol=1e-5)


def test_sigint_leaves_no_process_and_the_command_resumes(marker, tmp_path, out):
    spikes = make_spikes(900)
    clip, file = write_dat(tmp_path / "clip.dat", spikes), tmp_path / "graph.yaml"
    file.write_text(yaml.safe_dump(build_graph(["chain"], chain=("Chain", "tfp", {"delay": 0.1}))))
    arguments = ["run", file, clip, "--out", out, "--size", "28x18", "--chunk", "20", "--executor", "ray"]
    driver = subprocess.Popen(
        [sys.executable, "-m", "spikeline", *arguments], stderr=subprocess.PIPE, text=True, start_new_session=True
    )
    wait_until((out / "clip/chain/image/c.4.0.0").exists)
    os.killpg(driver.pid, signal.SIGINT)
    stderr_text = driver.communicate(timeout=60)[1]
    assert (driver.returncode, stderr_text) == (130, "stopped; the same command goes on from the last commit\n")
    assert find_marked_processes(marker) == []
    assert "resume" in run_pipeline(file, clip, out).plan
    np.testing.assert_array_equal(
        quantize_images(read_output(out, "chain")),
        compute_reference_chain(quantize_images(compute_reference_tfp(spikes))),
    )
