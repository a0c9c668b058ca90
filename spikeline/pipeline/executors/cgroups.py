"""Memory and CPU limits that Linux control groups (v1 and v2) put on this process.

Containers set them on the root cgroup that they mount. Slurm and systemd set them on any ancestor of the process's
own cgroup, so every ancestor is read and the lowest limit applies.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

PROCESS_DIRECTORY = Path("/proc/self")


def get_memory_limit() -> float:
    """Return the lowest memory limit in bytes, or infinity if there is none."""
    limits = (
        int(value)
        for directory in _find_directories("memory")
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes")
        for value in _read_text(directory / name).split()
        if value != "max"
    )
    return min(limits, default=math.inf)


def get_cpu_limit() -> float:
    """Return the lowest CPU quota in cores, rounded up, or infinity if there is none."""
    limits = []
    for directory in _find_directories("cpu"):
        names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")  # v2 has the first file, and v1 the other two
        match " ".join(_read_text(directory / name) for name in names).split():
            case [quota, period] if quota.isdecimal():  # no quota is "max" in v2, and "-1" in v1
                limits.append(math.ceil(int(quota) / int(period)))
    return min(limits, default=math.inf)


def _find_directories(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroup and of its visible ancestors. See cgroups(7) and proc(5)."""
    cgroup_paths = {}  # by filesystem type
    for line in _read_text(PROCESS_DIRECTORY / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            cgroup_paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read_text(PROCESS_DIRECTORY / "mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        filesystem_type, *_, options = filesystem.split()
        if filesystem_type in cgroup_paths and (filesystem_type == "cgroup2" or controller in options.split(",")):
            root, mount_point = map(_unescape_path, mount.split()[3:5])
            own_path = cgroup_paths[filesystem_type]
            # A container may mount only its own subtree, while /proc names the cgroup by its path on the host.
            relative = own_path.relative_to(root) if own_path.is_relative_to(root) else PurePosixPath()
            yield from (Path(mount_point, ancestor) for ancestor in (relative, *relative.parents))


def _unescape_path(field: str) -> str:
    """Decode mountinfo's octal escapes of spaces and backslashes."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _read_text(file: Path) -> str:
    """Return "" for a file that this system does not have or does not let the process read."""
    try:
        return file.read_text(errors="surrogateescape")
    except OSError:
        return ""
