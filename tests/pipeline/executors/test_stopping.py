"""Stopping a run whose stage hangs."""

import os
import secrets
import signal
import subprocess
import sys
import threading

import pytest
import yaml

from spikeline import IMAGE, stage
from spikeline.pipeline.executors.local import has_task_threads
from tests.support.recordings import run_pipeline, snapshot_store_files
from tests.support.services import PROCESS_MARKER_VARIABLE, find_marked_processes, kill_processes, wait_until

HANGING_STAGE = """
import ctypes, pathlib
from spikeline import IMAGE, stage

@stage(inputs={{"image": IMAGE}}, output=IMAGE)
def hang(image):
    pathlib.Path({marker!r}).touch()
    ctypes.{loader}(None).sleep(600)
"""
STAGE_ENTERED, STAGE_RELEASED = threading.Event(), threading.Event()


def make_graph(stage_type):
    return {"extends": "tfp", "stages": {"hung": {"type": stage_type, "inputs": {"image": "image"}}}, "save": ["hung"]}


@pytest.mark.parametrize(
    ("executor", "loader", "expected_status"),
    [("local", "CDLL", 130), ("local", "PyDLL", -signal.SIGKILL), ("ray", "PyDLL", 130)],  # PyDLL keeps the GIL
)
def test_sigterm_ends_the_command_and_leaves_nothing_behind(clip, out, tmp_path, executor, loader, expected_status):
    """The watchdog enforces the time limit, so status 130 shows that the command ended within it."""
    marker, mark = tmp_path / "hanging", secrets.token_hex(8)
    (tmp_path / "mine.py").write_text(HANGING_STAGE.format(marker=str(marker), loader=loader))
    (tmp_path / "graph.yaml").write_text(yaml.safe_dump(make_graph("./mine.py:hang")))
    temporary_directory = tmp_path / ("long" * 15)  # too long for the path of a socket
    temporary_directory.mkdir()
    arguments = ["run", tmp_path / "graph.yaml", clip, "--out", out, "--size", "28x18", "--executor", executor]
    environment = os.environ | {PROCESS_MARKER_VARIABLE: mark, "TMPDIR": str(temporary_directory)}
    environment.pop("RAY_TMPDIR", None)
    driver = subprocess.Popen([sys.executable, "-m", "spikeline", *arguments], env=environment)
    try:
        wait_until(lambda: marker.exists() or driver.poll() is not None)
        options = [word for process in find_marked_processes(mark) for word in process.cmdline()]
        sessions = [word.partition("=")[2] for word in options if word.startswith("--temp_dir=")]
        assert bool(sessions) == (executor == "ray")
        driver.terminate()
        assert driver.wait(60) == expected_status
        wait_until(lambda: not find_marked_processes(mark), 30)
    finally:
        kill_processes(find_marked_processes(mark))
    assert not [*filter(os.path.exists, sessions), *temporary_directory.iterdir()]
    assert run_pipeline(make_graph("tests.support.toy_stages:delay_frames"), clip, out, overwrite=True).written


@stage(inputs={"image": IMAGE}, output=IMAGE)
def block(image):
    STAGE_ENTERED.set()
    assert STAGE_RELEASED.wait(60)
    return image


def test_a_stage_that_returns_after_the_stop_writes_nothing(clip, out):
    def interrupt():
        STAGE_ENTERED.wait(60)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            run_pipeline(make_graph(block), clip, out)
        assert has_task_threads()
        files_at_release = snapshot_store_files(out)
    finally:
        STAGE_RELEASED.set()
    wait_until(lambda: not has_task_threads())
    assert snapshot_store_files(out) == files_at_release
