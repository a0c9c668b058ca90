import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run side by side, one to a core
# A shell starts background jobs with SIGINT ignored, and the tests of Ctrl-C would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


@pytest.fixture(scope="session")
def shared():
    """Recordings and reference outputs that are other people's work, and so live beside the repository."""
    directory = Path(__file__).resolve().parents[2] / "shared"
    if not (directory / "study").is_dir():
        pytest.skip("needs ../shared")
    return directory


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")


def pytest_pyfunc_call(pyfuncitem):
    """Run a test that forks in a new interpreter: threads and locks that earlier tests left could block the child."""
    if not pyfuncitem.get_closest_marker("forks") or "ISOLATED_TEST" in os.environ:
        return None
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", pyfuncitem.nodeid]
    environment = os.environ | {"ISOLATED_TEST": "1"}
    result = subprocess.run(
        command, cwd=pyfuncitem.config.rootpath, env=environment, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return True


@pytest.fixture
def spikes():
    from tests.support.recordings import make_spikes  # imports NumPy, so only after OMP_NUM_THREADS is set

    return make_spikes()


@pytest.fixture
def clip(tmp_path, spikes):
    from tests.support.recordings import write_dat

    return write_dat(tmp_path / "clip.dat", spikes)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.zarr"


@pytest.fixture
def synchronous_commits(monkeypatch):
    """Commit after each task in the scheduler's thread, so that a short run cannot end before its first event."""
    monkeypatch.setattr("spikeline.pipeline.execution.scheduler.MAX_COMMITS_PER_SECOND", 10**9)
    monkeypatch.setattr("spikeline.pipeline.execution.callback_queue.Job.start_thread", lambda job: job.run())
