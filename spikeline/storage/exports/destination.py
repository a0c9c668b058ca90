"""The destination of an export. Files are staged in a temporary directory, and moved only when all are complete."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from spikeline.errors import OutputExistsError, ParameterError, make_output_exists_error
from spikeline.parameters import format_parameter
from spikeline.storage.filesystem.atomic_write import PARTIAL_SUFFIX
from spikeline.storage.filesystem.location import Location

READOUT_DIGITS = 10  # in a frame's file name, so that 69 hours at 40 kHz sort in order


@dataclass(frozen=True)
class ExportDestination:
    """A file, or a directory with one file per frame.

    Attributes:
        path: The file or directory.
        suffix: The file extension, with its dot.
        stem: The prefix of the frames' file names if `path` is a directory, and otherwise None.
        overwrite: Whether the files of an earlier export may be replaced.
    """

    path: Path
    suffix: str
    stem: str | None
    overwrite: bool

    def get_frame_name(self, readout: int) -> str:
        """Return the name of the file for the frame at `readout`."""
        return f"{self.stem}_{readout:0{READOUT_DIGITS}}{self.suffix}" if self.stem else self.path.name

    def check_writable(self, store: Location, source_path: str) -> None:
        """Reject a path in `store`, in the recording at `source_path`, or with files that may not be replaced."""
        parameter = format_parameter("to", str(self.path))
        if store.contains(Location.from_path(self.path)):
            raise ParameterError(f"{parameter} is inside the store; choose a path outside it")
        # The source of a simulation or of an array in memory is a description, not a path.
        has_source = os.path.isabs(source_path) and os.path.lexists(source_path)  # a deleted one may be restored
        if has_source and self.path.resolve().is_relative_to(Path(source_path).resolve()):
            raise ParameterError(f"{parameter} is the recording itself, or inside it; choose another path")
        if self.path.exists() and self.path.is_dir() != bool(self.stem):
            problem = "is a file, not a directory" if self.stem else "is a directory, not a file"
            raise ParameterError(f"{parameter} {problem}; choose another path")
        self._find_replaceable_files()

    @contextmanager
    def open_staging_directory(self) -> Iterator[Path]:
        """Yield a temporary directory, whose files are moved to the destination unless the context raises."""
        output_directory = self.path if self.stem else self.path.parent
        existing_ancestor = next(
            directory for directory in (output_directory, *output_directory.parents) if directory.exists()
        )
        with tempfile.TemporaryDirectory(PARTIAL_SUFFIX, ".", existing_ancestor) as staging_directory:
            yield Path(staging_directory)
            previous_files = self._find_replaceable_files()  # again, because files may have appeared meanwhile
            output_directory.mkdir(parents=True, exist_ok=True)
            written_names = set(os.listdir(staging_directory))
            for name in written_names:
                Path(staging_directory, name).replace(output_directory / name)
            for previous_file in previous_files:
                if previous_file.name not in written_names:
                    previous_file.unlink()

    def _find_replaceable_files(self) -> list[Path]:
        """Return the files that the export replaces, or raise `OutputExistsError` if it may not."""
        if self.stem and self.path.is_dir():
            frame_pattern = re.compile(rf"{re.escape(self.stem)}_\d{{{READOUT_DIGITS},}}{re.escape(self.suffix)}")
            existing_files = sorted(file for file in self.path.iterdir() if frame_pattern.fullmatch(file.name))
        else:
            existing_files = [self.path] if os.path.lexists(self.path) else []
        if existing_files and self.suffix == ".npy" and _may_hold_spikes(self.path):
            raise OutputExistsError(f"{self.path} may be a recording, so it is never replaced; choose another path")
        if existing_files and not self.overwrite:
            raise make_output_exists_error(existing_files[0])
        return existing_files


def _may_hold_spikes(file: Path) -> bool:
    """Return whether `file` is a `.npy` array of integers or booleans, or one of floats that are all 0 or 1."""
    try:
        values = np.lib.format.open_memmap(file, mode="r")
    except (ValueError, EOFError, OSError):
        return False
    if values.dtype.kind != "f":
        return True
    buffers = np.nditer(values, ["external_loop", "buffered", "zerosize_ok"], buffersize=2**20)
    return all(np.isin(buffer, (0, 1)).all() for buffer in buffers) and bool(values.any())
