"""Which cluster a run joins, and the addresses that cannot work. No test here starts Ray."""

import socket

import pytest

from spikeline import SpikelineError
from tests.support.recordings import run_pipeline


@pytest.fixture
def address(monkeypatch):
    """A port that accepts connections, on a host without a Ray node."""
    import ray

    monkeypatch.setattr("psutil.process_iter", lambda *_: [])
    monkeypatch.setattr(ray, "init", lambda **_: pytest.fail("Ray would wait for a minute"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"127.0.0.1:{server.getsockname()[1]}"


@pytest.mark.parametrize(
    ("scheme", "message"),
    [("", "no Ray node runs on this host"), ("ray://", "not the URL"), ("http://", "not the URL")],
)
def test_an_address_that_cannot_work_from_this_host_is_refused(address, clip, out, scheme, message):
    with pytest.raises(SpikelineError, match=f"{message}.*one of the cluster's nodes"):
        run_pipeline("tfp", clip, out, executor="auto", address=scheme + address)
    assert not out.exists()


def test_only_a_ray_job_joins_the_cluster_of_its_environment(address, clip, tmp_path, monkeypatch):
    from ray._private.runtime_env.constants import RAY_JOB_CONFIG_JSON_ENV_VAR

    monkeypatch.setenv("RAY_ADDRESS", address)
    assert "executor: local" in run_pipeline("tfp", clip, tmp_path / "a", executor="auto").plan
    monkeypatch.setenv(RAY_JOB_CONFIG_JSON_ENV_VAR, "{}")
    with pytest.raises(SpikelineError, match=f"cannot join the Ray cluster at {address}"):
        run_pipeline("tfp", clip, tmp_path / "b", executor="auto")


def test_a_timeout_of_the_private_cluster_is_an_ordinary_error(clip, out, monkeypatch):
    def time_out(**_):
        raise Exception("The current node timed out during startup.")

    monkeypatch.setattr("ray.init", time_out)
    with pytest.raises(SpikelineError, match=r"Ray did not start \(The current node timed out"):
        run_pipeline("tfp", clip, out, executor="ray")
