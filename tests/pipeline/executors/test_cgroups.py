"""Limits of Slurm, systemd and containers, on a generated /proc and cgroup tree."""

import psutil
import pytest

from spikeline.pipeline.executors import cgroups, local_resources
from spikeline.stages.runtime import threads

LIMIT = 400_000_000
V1_UNLIMITED = "9223372036854771712"
# Each case: /proc/self/cgroup, mounts as (root, directory, filesystem type and options), and files.
CASES = {
    "v2 under Slurm": (
        "0::/slurm/job_7/step_0/task_0",
        [("/", "unified", "cgroup2 cgroup2 rw")],
        {
            "unified/slurm/job_7/step_0/task_0/memory.max": "max",
            "unified/slurm/job_7/step_0/task_0/cpu.max": "max 100000",
            "unified/slurm/job_7/step_0/memory.max": 2 * LIMIT,
            "unified/slurm/job_7/memory.max": LIMIT,
            "unified/slurm/job_7/cpu.max": "250000 100000",
            "unified/slurm/job_8/memory.max": 1,
        },
    ),
    "v2 in a container": (
        "0::/",
        [("/", "unified", "cgroup2 cgroup2 rw")],
        {"unified/memory.max": LIMIT, "unified/cpu.max": "300000 100000"},
    ),
    "v1 under Slurm, beside an empty v2": (
        "5:cpu,cpuacct:/batch\n4:memory:/slurm/job_7/step_0\n3:cpuset:/other\n0::/user.slice",
        [
            ("/", "memory", "cgroup cgroup rw,memory"),
            ("/", "cpu,cpuacct", "cgroup cgroup rw,cpu,cpuacct"),
            ("/", "unified", "cgroup2 cgroup2 rw"),
        ],
        {
            "memory/memory.limit_in_bytes": V1_UNLIMITED,
            "memory/slurm/job_7/memory.limit_in_bytes": LIMIT,
            "cpu,cpuacct/cpu.cfs_quota_us": -1,
            "cpu,cpuacct/cpu.cfs_period_us": 100000,
            "cpu,cpuacct/batch/cpu.cfs_quota_us": 150000,
            "cpu,cpuacct/batch/cpu.cfs_period_us": 50000,
        },
    ),
    "v1 in a container that mounts a subtree": (
        "4:memory,cpu:/machine/a\\x2db/inner",
        [("/machine/a\\134x2db", "both", "cgroup cgroup rw,memory,cpu")],
        {"both/inner/memory.limit_in_bytes": LIMIT, "both/cpu.cfs_quota_us": 3000, "both/cpu.cfs_period_us": 1000},
    ),
}


@pytest.fixture(autouse=True)
def _use_generated_proc(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "PROCESS_DIRECTORY", tmp_path)
    monkeypatch.setattr(threads, "get_cpu_count", lambda: 64)


@pytest.mark.parametrize("case", CASES)
def test_the_lowest_limit_among_a_cgroups_ancestors_applies(case, tmp_path):
    membership, mounts, files = CASES[case]
    lines = [f"30 20 0:26 {root} {tmp_path / name} rw shared:4 - {filesystem}" for root, name, filesystem in mounts]
    files = files | {"cgroup": membership, "mountinfo": "\n".join(["20 1 8:1 / / rw - ext4 /dev/sda1 rw", *lines])}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    actual = local_resources.get_local_resources(detect_gpus=False)
    assert (actual.cpu_count, actual.memory_bytes) == (3, local_resources.DEFAULT_MEMORY_FRACTION * LIMIT)


def test_a_system_without_cgroups_has_all_its_cores_and_memory():
    actual = local_resources.get_local_resources(detect_gpus=False)
    assert (actual.cpu_count, actual.memory_bytes) == (
        64,
        int(local_resources.DEFAULT_MEMORY_FRACTION * psutil.virtual_memory().total),
    )
