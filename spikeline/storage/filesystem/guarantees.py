"""Checks the two filesystem guarantees that a store needs: atomic file replacement, and locks."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from spikeline.errors import StoreError
from spikeline.parameters import format_parameter
from spikeline.storage.filesystem.location import Location

# Protocols whose uploads are atomic and can be conditional. For others, fsspec emulates both in several steps.
STORE_PROTOCOLS = frozenset({"s3", "s3a", "gs", "gcs", "az", "abfs", "abfss", "memory"})
# FUSE drivers that present a bucket as a directory. Their locks and exclusive creates do not reach other machines.
BUCKET_DRIVERS = frozenset({"s3fs", "gcsfuse", "goofys", "geesefs", "rclone", "blobfuse", "blobfuse2", "mountpoint-s3"})
# Mount options of Lustre, NFS and SMB with which `flock` succeeds on several machines at once.
NODE_LOCAL_LOCK_OPTIONS = frozenset({"localflock", "nolock", "local_lock=flock", "local_lock=all", "nobrl"})


class Mount(NamedTuple):
    driver: str  # the filesystem type; for FUSE, the program
    options: frozenset[str]


def check_store_filesystem(location: Location) -> None:
    """Reject a location where a crash or a second run could corrupt a store. Nothing is written.

    Args:
        location: The root of the store, which need not exist.

    Raises:
        StoreError: The filesystem lacks atomic replacement or locks.
    """
    if location.local_path:
        if (driver := _find_mount(location.local_path).driver) in BUCKET_DRIVERS:
            raise StoreError(
                f"{format_parameter('out', str(location))} is on a {driver} mount, which cannot lock a store against "
                "other machines; give the bucket's URL (s3://, gs:// or az://), or a path on a disk"
            )
    elif location.protocol not in STORE_PROTOCOLS or "::" in location.root:
        raise StoreError(
            f"{format_parameter('out', str(location))}: this kind of URL has no atomic, exclusive writes, which a "
            "store needs; give a path on a disk, or a plain s3://, gs:// or az:// URL"
        )


def has_node_local_locks(path: Path) -> bool:
    """Return whether `path` is on a network mount whose `flock` excludes only the processes of this machine."""
    mount = _find_mount(path)
    return mount.driver == "sshfs" or bool(mount.options & NODE_LOCAL_LOCK_OPTIONS)


def _find_mount(path: Path) -> Mount:
    import psutil  # readers of a store import this module, and do not need it

    partitions = {partition.mountpoint: partition for partition in psutil.disk_partitions(all=True)}
    path = path.resolve()
    for directory in (path, *path.parents):
        if partition := partitions.get(str(directory)):
            driver = partition.device if partition.fstype == "fuse" else partition.fstype.removeprefix("fuse.")
            return Mount(driver, frozenset(partition.opts.split(",")))
    return Mount("", frozenset())  # a chroot's root is not listed
