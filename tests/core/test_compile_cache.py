"""Compiled kernels on an installation where neither the package nor the home directory is writable."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import spikeline
from spikeline.core.compile_cache import create_private_directory

SCRIPT = """
import numpy as np
import spikeline.stages.kernels.cpu.simd
import spikeline.stages.classic.tfstp
from spikeline.storage.readers.arrays.transpose_kernels import pack_columns
assert pack_columns(np.ones((1, 8, 1), np.uint8)).item() == 255
"""


@pytest.fixture
def run_read_only(tmp_path):
    """Regular files in place of the cache directories make them unwritable, even for root."""
    ignore = shutil.ignore_patterns("__pycache__", "shipped")
    package = shutil.copytree(Path(spikeline.__file__).parent, tmp_path / "spikeline", ignore=ignore)
    for module in package.rglob("__init__.py"):
        (module.parent / "__pycache__").touch()
    (tmp_path / "home").touch()
    (tmp_path / "tmp").mkdir()
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("NUMBA", "TRITON", "XDG"))}
    environment |= {"HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path / "tmp"), "PYTHONPATH": str(tmp_path)}
    return lambda script: subprocess.run([sys.executable, "-c", script], env=environment, cwd=tmp_path, check=True)


def test_numba_caches_in_a_private_directory(run_read_only, tmp_path):
    run_read_only(SCRIPT)
    (directory,) = (tmp_path / "tmp").iterdir()
    assert directory.stat().st_mode & 0o777 == 0o700
    assert list(directory.rglob("*_pack*.nbc"))


def test_kernels_run_without_any_writable_directory(run_read_only, tmp_path):
    run_read_only("import os, tempfile; tempfile.tempdir = os.environ['HOME']" + SCRIPT)
    assert not list(tmp_path.rglob("*.nbc"))


def test_triton_caches_in_a_private_directory(run_read_only, tmp_path):
    pytest.importorskip("triton")
    run_read_only(
        "from spikeline.core.compile_cache import configure_triton_cache; configure_triton_cache()\n"
        "from triton.runtime.cache import get_cache_manager; get_cache_manager('00').put(b'', 'kernel.cubin')"
    )
    assert list((tmp_path / "tmp").glob("spikeline-cache-*/triton/*/kernel.cubin"))


@pytest.mark.parametrize("problem", ["permissions", "symlink", "owner"])
def test_non_private_cache_directory_is_not_used(problem, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    if problem == "owner":
        other_uid = os.getuid() + 1
        monkeypatch.setattr(os, "getuid", lambda: other_uid)
    existing = tmp_path / f"spikeline-cache-{os.getuid()}"
    existing.mkdir(mode=0o700)
    if problem == "permissions":
        existing.chmod(0o777)
    elif problem == "symlink":
        existing.symlink_to(existing.rename(tmp_path / "target"))
    directory = create_private_directory.__wrapped__()
    assert directory.resolve() != existing.resolve()
    assert directory.stat().st_mode & 0o777 == 0o700
