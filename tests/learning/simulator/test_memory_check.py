import resource
import subprocess
import sys

import pytest
from PIL import Image

from spikeline.errors import ResourceError
from spikeline.learning.simulator.builder import Simulation, build_simulation


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_frame_beyond_address_space_limit_is_rejected_without_traceback(tmp_path):
    limit = (4 * 10**9, resource.getrlimit(resource.RLIMIT_AS)[1])
    script = (
        f"import resource, runpy; resource.setrlimit(resource.RLIMIT_AS, {limit}); "
        "runpy.run_module('spikeline', run_name='__main__')"
    )
    arguments = ["simulate", "scene", "--size", "16384x16384", "--out", str(tmp_path / "large.dat")]
    result = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, timeout=120)
    message = " ".join(result.stderr.split())
    assert result.returncode == 1
    assert "16384x16384 frames needs about 48.3 GB of memory, and the address-space limit leaves" in message
    assert "Traceback" not in message
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("source", ["scene", "0.png", "."], ids=["procedural", "photograph", "frames"])
def test_frame_beyond_machine_or_cgroup_memory_is_rejected(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    Image.new("L", (8, 8)).save("0.png")
    with pytest.raises(ResourceError, match=r"needs about .* and the machine has .*; lower `size`"):
        build_simulation(Simulation(source=source, size=(2**20, 2**20)))
    with pytest.raises(ResourceError, match=r"needs about .* and the cgroup's limit is 10(\.0)? MB"):
        build_simulation(Simulation(source=source), memory_limit=10**7)
    build_simulation(Simulation(source=source, size=(32, 32)), memory_limit=10**7)
