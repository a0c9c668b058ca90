"""Runs one batch of fuzzing, or more for the duration in the environment variable FUZZ_SECONDS."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.storage.readers import fuzzing


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_mutated_files_yield_correct_spikes_or_clear_error():
    arguments = [sys.executable, "-m", "tests.storage.readers.fuzzing", os.environ.get("FUZZ_SECONDS", "0")]
    environment = os.environ | {"MALLOC_ARENA_MAX": "2"}  # each arena reserves address space
    result = subprocess.run(arguments, capture_output=True, text=True, cwd=Path(__file__).parents[3], env=environment)
    assert result.returncode == 0, result.stderr[-6000:]
    print(result.stdout)
    outcomes = Counter(json.loads(result.stdout))
    for outcome in ("intact accepted", "mutated accepted", "mutated rejected"):
        assert outcomes[outcome] > 0.1 * outcomes.total()


@pytest.mark.parametrize(
    ("name", "position", "count"),
    [
        ("header.bin", 29685, 1135),
        ("header.bin", 61426, 1115),
        ("header.bin", 66813, 2197),
        ("plain.dat", 7219, 1925),
        ("plain.dat", 40000, 1600),
        ("plain.dat", 66127, 2340),
    ],
)
def test_long_insertion_in_dim_moving_scene_is_located(name, position, count, tmp_path):
    samples = fuzzing.create_samples(tmp_path, [name])
    assert fuzzing.check_case(tmp_path, samples, (name, 0, "insert", position, count)) == "accepted"
