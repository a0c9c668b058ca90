"""Checkpoints of a stateful stage at chunk boundaries, kept until the recording's outputs are finished."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from spikeline.errors import CorruptStoreError
from spikeline.storage.filesystem.location import Location
from spikeline.storage.store.codecs import read_with_checksum, write_with_checksum

TAG_KEY = "spikeline.tag"  # the entry that ties a checkpoint to its directory and boundary


@dataclass(frozen=True)
class CheckpointStore:
    """The checkpoints of one stage.

    `directory` is named after everything that determines the state, so any intact file in it is valid.
    """

    directory: Location

    def list_boundaries(self) -> list[int]:
        """Return the boundaries that have a checkpoint."""
        return [int(entry.name) for entry in self.directory.list_directory() if entry.name.isdecimal()]

    def save(self, boundary: int, state: dict[str, np.ndarray]) -> None:
        """Write `state` durably as the checkpoint of `boundary`."""
        from safetensors.numpy import save

        data = save(state | {TAG_KEY: self._get_tag(boundary)})
        write_with_checksum(self.get_file(boundary), np.frombuffer(data, np.uint8), compress=False)

    def load(self, boundary: int) -> dict[str, np.ndarray]:
        """Return the state at `boundary`, or raise `CorruptStoreError` if its file is missing or invalid."""
        from safetensors.numpy import load

        file, tag = self.get_file(boundary), self._get_tag(boundary)
        state = load(read_with_checksum(file, compress=False).tobytes())
        if not np.array_equal(state.pop(TAG_KEY, tag), tag):  # checkpoints of format 1 have no tag
            raise CorruptStoreError(f"{file} is the checkpoint of another stage or read-out")
        return state

    def get_file(self, boundary: int) -> Location:
        """Return the file of the checkpoint of `boundary`, which need not exist."""
        return self.directory / str(boundary)

    def _get_tag(self, boundary: int) -> np.ndarray:
        return np.frombuffer(f"{self.directory.name}/{boundary}".encode(), np.uint8)
