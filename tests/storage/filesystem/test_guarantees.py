"""Network filesystems and object stores, simulated by injecting their errors."""

import errno
import fcntl
import os
import stat
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from botocore.exceptions import ClientError
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem
from s3fs.errors import translate_boto_error

import spikeline
from spikeline import SpikelineError
from spikeline.storage.filesystem import location, locks
from spikeline.storage.filesystem.guarantees import check_store_filesystem
from spikeline.storage.filesystem.location import Location, PathExistsError
from spikeline.storage.filesystem.locks import FileLock, Lease, LockedError


@pytest.fixture(autouse=True)
def short_timeouts(monkeypatch):
    monkeypatch.setattr(location, "RETRY_DELAYS", (0, 0, 0))
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1.0)


def inject_errors(monkeypatch, owner, name, errors):
    """Each call raises and removes the last of `errors`, while there are any."""
    original = getattr(owner, name)

    def call(*args, **options):
        if errors:
            raise errors.pop()
        return original(*args, **options)

    monkeypatch.setattr(owner, name, call)


def mock_mount(monkeypatch, path, fstype, options="rw", device="server:/export"):
    root = SimpleNamespace(mountpoint="/", fstype="ext4", opts="rw", device="/dev/sda")
    mount = SimpleNamespace(mountpoint=str(path.resolve()), fstype=fstype, opts=options, device=device)
    monkeypatch.setattr("psutil.disk_partitions", lambda all: [root, mount])


def make_s3_error(status, code):
    response = {"Error": {"Code": code, "Message": "refused"}, "ResponseMetadata": {"HTTPStatusCode": status}}
    return translate_boto_error(ClientError(response, "PutObject"))


def test_a_stale_nfs_handle_is_retried(tmp_path, monkeypatch):
    file = Location.from_path(tmp_path / "zarr.json")
    file.write(b"{}")
    errors = [OSError(errno.ESTALE, "Stale file handle")] * 2
    inject_errors(monkeypatch, LocalFileSystem, "cat_file", errors)
    assert file.read() == b"{}"
    errors.append(OSError(errno.EIO, "Input/output error"))
    with pytest.raises(SpikelineError, match="Input/output error"):
        file.read()


def test_only_io_errors_are_retried(tmp_path, monkeypatch):
    file = Location.from_path(f"memory://{tmp_path.name}/a")
    file.write(b"a")
    errors = [ConnectionResetError(), TimeoutError(), make_s3_error(500, "InternalError")]
    inject_errors(monkeypatch, MemoryFileSystem, "cat_file", errors)
    assert file.read() == b"a"
    errors.append(TypeError("unexpected keyword"))
    with pytest.raises(SpikelineError, match="unexpected keyword"):
        file.read()


def test_write_succeeds_if_directory_cannot_be_synced(tmp_path, monkeypatch):
    def sync_files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", sync_files_only)
    Location.from_path(tmp_path / "new" / "a").write(b"a")
    assert (tmp_path / "new" / "a").read_bytes() == b"a"


def test_macos_flushes_the_drive_cache(tmp_path, monkeypatch):
    commands = []
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
        patch.setattr(fcntl, "fcntl", lambda _, command: commands.append(command))
        Location.from_path(tmp_path / "a").write(b"a")
    assert commands == [51, 51]  # the file and its directory


@pytest.mark.parametrize("flock", ["missing", "node-local"])
def test_lease_replaces_flock_and_expires_after_crash(tmp_path, monkeypatch, flock):
    if flock == "missing":
        inject_errors(monkeypatch, fcntl, "flock", [OSError(errno.ENOSYS, "Function not implemented")] * 100)
    else:
        monkeypatch.setattr(fcntl, "flock", lambda *_: None)  # as on two machines
        mock_mount(monkeypatch, tmp_path, "lustre", "rw,localflock")
    file, subject = Location.from_path(tmp_path / "lock"), Location.from_path(tmp_path)
    first = FileLock(file, subject)
    with pytest.raises(LockedError):
        FileLock(file, subject)
    first._lock._stop_event.set()  # the renewals stop, as after a crash
    first._lock._renewal_thread.join()
    second = FileLock(file, subject)
    with pytest.raises(SpikelineError, match="took over"):
        first.check_held()
    second.check_held()
    second.release()
    FileLock(file, subject, lambda _: pytest.fail("waited for a released lease")).release()


@pytest.mark.parametrize(
    "url", ["ftp://127.0.0.1/a", "sftp://127.0.0.1/a", "https://127.0.0.1/a", "simplecache::s3://bucket/a"]
)
def test_a_url_without_atomic_writes_is_rejected_as_a_store(url, monkeypatch):
    monkeypatch.setattr("fsspec.url_to_fs", lambda _: pytest.fail("a request was made"))
    monkeypatch.setattr("aiohttp.ClientSession", lambda **_: pytest.fail("a request was made"))
    with pytest.raises(SpikelineError, match="no atomic, exclusive writes"):
        spikeline.run("tfp", np.zeros((61, 8, 8), bool), url)


@pytest.mark.parametrize(("fstype", "device"), [("fuse.gcsfuse", "bucket"), ("fuse", "mountpoint-s3")])
def test_a_mounted_bucket_is_rejected_as_a_store(tmp_path, monkeypatch, fstype, device):
    mock_mount(monkeypatch, tmp_path / "bucket", fstype, device=device)
    check_store_filesystem(Location.from_path(tmp_path / "bucket2" / "a.zarr"))
    with pytest.raises(SpikelineError, match="give the bucket's URL"):
        check_store_filesystem(Location.from_path(tmp_path / "bucket" / "a.zarr"))


def test_conditional_puts_of_s3_compatible_servers(tmp_path, monkeypatch):
    root = Location.from_path(f"memory://{tmp_path.name}")
    errors = [make_s3_error(501, "NotImplemented"), make_s3_error(412, "PreconditionFailed")]
    inject_errors(monkeypatch, MemoryFileSystem, "pipe_file", errors)
    with pytest.raises(PathExistsError):
        (root / "a").create_exclusive(b"a")
    with pytest.raises(SpikelineError, match="does not support conditional puts"):
        Lease(root, root, print)


def test_a_server_that_ignores_the_condition_cannot_be_locked(tmp_path, monkeypatch):
    root, put = Location.from_path(f"memory://{tmp_path.name}"), MemoryFileSystem.pipe_file
    monkeypatch.setattr(MemoryFileSystem, "pipe_file", lambda fs, path, data, **_: put(fs, path, data))
    with pytest.raises(SpikelineError, match="does not support conditional puts"):
        Lease(root, root, print)
