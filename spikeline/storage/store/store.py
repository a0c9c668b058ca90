"""A store: STORE/<recording>/<output>, with locks, checkpoints and run reports in STORE/.spikeline."""

from __future__ import annotations

import contextlib
import json
import secrets
import shutil
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from spikeline.errors import CorruptStoreError, OutputExistsError, StoreError
from spikeline.parameters import format_parameter
from spikeline.storage.filesystem.guarantees import check_store_filesystem
from spikeline.storage.filesystem.location import Location, PathNotFoundError
from spikeline.storage.filesystem.locks import FileLock, Lease
from spikeline.storage.store import zarr_metadata
from spikeline.storage.store.checkpoints import CheckpointStore
from spikeline.storage.store.commit_record import (
    FORMAT_VERSION,
    ForeignNodeError,
    NewerFormatError,
    check_format_version,
)
from spikeline.storage.store.output import Output

PRIVATE_DIRECTORY = ".spikeline"


@dataclass(frozen=True)
class Store:
    """The store at `root`, which need not exist yet."""

    root: Location

    @staticmethod
    def open(root: Location) -> Store:
        """Return the existing store at `root`, or raise `StoreError`."""
        store = Store(root)
        if not store.exists():
            if not root.stat():
                raise StoreError(f"{root} does not exist")
            raise StoreError(f"{root} is not a spikeline store; expected the {format_parameter('out')} of a run")
        return store

    def exists(self) -> bool:
        """Return whether the root is a store. Raise `StoreError` if its metadata is corrupt or too new."""
        file = self.root / "zarr.json"
        try:
            version = int(json.loads(file.read())["attributes"]["spikeline_store"]["format"])
        except PathNotFoundError:
            return False
        except (ValueError, KeyError, TypeError):
            if (self.root / PRIVATE_DIRECTORY).stat():
                raise CorruptStoreError(f"{file} is corrupt") from None
            return False
        check_format_version(version, self.root)
        return True

    def check_writable(self, *, repair: bool) -> None:
        """Reject a root that holds anything but a store. With `repair`, corrupt root metadata is accepted."""
        check_store_filesystem(self.root)
        try:
            if self.exists():
                return
        except CorruptStoreError:
            if repair:
                return
            raise
        entry, parameter = self.root.stat(), format_parameter("out", str(self.root))
        if entry and not entry.is_directory:
            raise OutputExistsError(f"{parameter} is a file, not a spikeline store; choose another path")
        names = [entry.name for entry in self.root.list_directory()]
        if PRIVATE_DIRECTORY not in names and (other_names := [name for name in names if name != ".DS_Store"]):
            raise OutputExistsError(
                f"{parameter} is not a spikeline store, and holds other files ({other_names[0]}); choose another path"
            )

    def create(self) -> None:
        """Create the root group. An existing store keeps its format version."""
        (self.root / PRIVATE_DIRECTORY).create_directory()
        self._write_root(self._read_format_version() or FORMAT_VERSION)

    def require_format_version(self, version: int) -> None:
        """Raise the store's format version to `version`, so that earlier releases refuse what they cannot read."""
        if self._read_format_version() < version:
            self._write_root(version)

    def get_free_bytes(self) -> int | None:
        """Return the free disk space, or None for an object store, which has no such limit."""
        local = self.root.local_path
        return (
            shutil.disk_usage(next(path for path in (local, *local.parents) if path.exists())).free if local else None
        )

    def list_recordings(self) -> list[str]:
        return list_groups(self.root)

    def list_outputs(self, recording: str) -> list[str]:
        return list_groups(self.root / recording)

    def find_output(self, recording: str, name: str) -> Output | None:
        """Return the output `name` of `recording`, or None if it does not exist or is a user's own Zarr data."""
        with contextlib.suppress(ForeignNodeError):
            return Output.find(self.root / recording / name)
        return None

    def open_intact_outputs(self, recording: str) -> dict[str, Output]:
        """Return the outputs of `recording` by name, without those whose commit record this release cannot read."""
        outputs = {}
        for name in self.list_outputs(recording):
            with contextlib.suppress(CorruptStoreError, NewerFormatError):
                if output := self.find_output(recording, name):
                    outputs[name] = output
        return outputs

    def acquire_lock(self, recording: str, notify: Callable[[str], None]) -> FileLock | Lease:
        """Lock `recording` for writing. `notify` gets a message before any wait for a lease to expire."""
        lock_location, subject = self.root / PRIVATE_DIRECTORY / "locks" / recording, self.root / recording
        return (
            FileLock(lock_location, subject, notify) if self.root.local_path else Lease(lock_location, subject, notify)
        )

    def observe_lease(self, recording: str) -> None:
        """Start the expiry timer of an earlier run's lease on `recording`, if there is one."""
        (FileLock if self.root.local_path else Lease).observe_lease(self.root / PRIVATE_DIRECTORY / "locks" / recording)

    def create_recording(self, recording: str) -> None:
        """Create the Zarr group of `recording`."""
        zarr_metadata.write_document(self.root / recording / "zarr.json", zarr_metadata.build_group_metadata({}))

    def get_checkpoint_store(self, recording: str, key: str) -> CheckpointStore:
        """Return the checkpoints of `recording` for `key`, which identifies a stage and its inputs."""
        return CheckpointStore(self.root / PRIVATE_DIRECTORY / "state" / recording / key)

    def delete_checkpoints(self, recording: str, retained_keys: Collection[str] = ()) -> None:
        """Delete the checkpoints of `recording`, except those of `retained_keys`."""
        directory = self.root / PRIVATE_DIRECTORY / "state" / recording
        if not retained_keys:
            directory.remove()
            return
        for entry in directory.list_directory():
            if entry.name not in retained_keys:
                (directory / entry.name).remove()

    def create_probe_file(self) -> Location:
        """Create a file with a random name, with which a worker checks that it has access to this store."""
        file = self.root / PRIVATE_DIRECTORY / f"probe-{secrets.token_hex(8)}"
        file.write(b"probe")
        return file

    def write_report(self, report: dict[str, Any]) -> None:
        """Write the JSON `report` of a run to a new file, named after the current time."""
        name = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{secrets.token_hex(3)}.json"
        (self.root / PRIVATE_DIRECTORY / "reports" / name).write(zarr_metadata.encode_metadata(report))

    def _read_format_version(self) -> int:
        """Return 0 if the root's metadata is missing or corrupt."""
        marker = zarr_metadata.read_attributes(self.root / "zarr.json").get("spikeline_store")
        return marker["format"] if isinstance(marker, dict) and isinstance(marker.get("format"), int) else 0

    def _write_root(self, version: int) -> None:
        document = zarr_metadata.build_group_metadata({"spikeline_store": {"format": version}})
        zarr_metadata.write_document(self.root / "zarr.json", document)


def list_groups(directory: Location) -> list[str]:
    """Return the sorted names of the Zarr groups in `directory`, without hidden ones."""
    entries = (entry for entry in directory.list_directory() if entry.is_directory and not entry.name.startswith("."))
    return [entry.name for entry in entries if (directory / entry.name / "zarr.json").stat()]
