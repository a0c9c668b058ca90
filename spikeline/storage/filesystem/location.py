"""A file or directory on any fsspec filesystem, with durable writes, retries, and no credentials in any message."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import fsspec
import numpy as np

from spikeline.errors import ParameterError, StoreError
from spikeline.storage.filesystem import atomic_write
from spikeline.storage.filesystem.io_errors import get_http_status, is_transient, unwrap_error

RETRY_DELAYS = (0.2, 1.0, 3.0)  # seconds
COPY_BYTES = 2**24  # at a time, in a concatenation
HTTP_PROTOCOLS = ("http", "https")
# The keys of fsspec's `info` that change with a file's content, by preference. Each backend has its own.
VERSION_KEYS = ("ETag", "etag", "mtime", "LastModified", "Content-MD5", "Digest", "Last-Modified", "modify", "CRC")
NO_CONDITIONAL_PUT = "the server does not support conditional puts (If-None-Match), which a store's lock needs"

type Bytes = bytes | memoryview

# A password may contain a slash, as AWS's secrets do; digits before a slash are a port.
# In Azure's `abfs://container@account`, the part before the @ is not a login.
_LOGIN_PATTERN = re.compile(r"(?<=://)([^/\s:]*:(?!\d+/|:)\S*|(?<!abfs://)(?<!abfss://)(?<!az://)[^/\s]*)@")
# In a chained URL such as `simplecache::zip://a.dat::s3://bucket/b.zip`, the first link with a path names the file.
_NAMING_LINK_PATTERN = re.compile(r"(?P<before>.*?)(?P<link>\w+://(?!::).+?)(?P<after>::.*)?", re.DOTALL)
_QUERY_PATTERN = re.compile(r"(https?://[^?\s]*|\w://[^?\s]*(?=\?\w+=))\?[^\s'\"]*")


class PathNotFoundError(StoreError):
    """A file or directory does not exist."""


class ShortReadError(StoreError):
    """A file ends before the end of the range that was requested."""


class PathExistsError(StoreError):
    """A file that was to be created exclusively exists already."""


@dataclass(frozen=True)
class FileInfo:
    """The metadata of one file or directory."""

    name: str
    is_directory: bool
    size: int  # bytes
    version: str  # an ETag or a modification time


class ByteRange(NamedTuple):
    """The bytes of `file` from offset `start` up to `stop`."""

    file: Location
    start: int
    stop: int


@dataclass(frozen=True, repr=False)
class Location:
    """A picklable path or URL. `str` omits its credentials, and every I/O error is raised as a `StoreError`.

    Attributes:
        root: An absolute path, or a URL as the user gave it.
        parts: The names that `/` has appended to `root`.
    """

    root: str
    parts: tuple[str, ...] = ()

    @staticmethod
    def from_path(path: str | os.PathLike[str] | Location) -> Location:
        """Return the location of `path`, which is a local path (`~` is expanded) or an fsspec URL."""
        if isinstance(path, Location):
            return path
        text = re.sub(r"^(file|local)://", "", os.fspath(path))
        if not text:
            raise ParameterError("a path is empty")
        return Location(text.rstrip("/") if "://" in text else os.path.abspath(os.path.expanduser(text)))

    def __truediv__(self, name: str) -> Location:
        return replace(self, parts=(*self.parts, name))

    def __repr__(self) -> str:
        return "/".join((_QUERY_PATTERN.sub(r"\1", _LOGIN_PATTERN.sub("", self.root)), *self.parts))

    @property
    def url(self) -> str:
        """The full path or URL, including the credentials that `str` omits."""
        return "/".join((self.root, *self.parts))

    @property
    def local_path(self) -> Path | None:
        return None if "://" in self.root else Path(self.root, *self.parts)

    @property
    def name(self) -> str:
        if self.parts:
            return self.parts[-1]
        return _split_chain(str(self))[1].rpartition("/")[2]

    @property
    def protocol(self) -> str:
        """The URL's scheme; of a chained URL, the first; "file" for a local path."""
        return "file" if self.local_path else re.split("::|://", self.root)[0]

    @property
    def parent(self) -> Location:
        if self.parts:
            return replace(self, parts=self.parts[:-1])
        before, link, after = _split_chain(self.root)
        directory = link.rpartition("/")[0] or "/"
        return Location(before + directory + ("/" if after and directory.endswith(":/") else "") + after)

    def contains(self, other: Location) -> bool:
        """Return whether `other` is this location or is below it. Local symbolic links are resolved."""
        if self.local_path and other.local_path:
            return other.local_path.resolve().is_relative_to(self.local_path.resolve())
        return f"{other}/".startswith(f"{self}/")

    def stat(self) -> FileInfo | None:
        """Return the metadata of the file or directory, or None if it does not exist."""
        with contextlib.suppress(PathNotFoundError):
            return _build_file_info(self._call("find", lambda fs, path: fs.invalidate_cache() or fs.info(path)))
        return None

    def list_directory(self) -> list[FileInfo]:
        """Return the entries of the directory, sorted by name; none if it does not exist."""

        def list_entries(fs: Any, path: str) -> list[FileInfo]:
            fs.invalidate_cache()  # a cached listing would hide other writers' files
            return [_build_file_info(info) for info in fs.ls(path, detail=True) if info["name"].rstrip("/") != path]

        with contextlib.suppress(PathNotFoundError):
            return sorted(self._call("list", list_entries), key=lambda entry: entry.name)
        return []

    def glob(self) -> list[Location]:
        """Return the matches of this glob pattern; none if it has no wildcard.

        The name of an existing local directory, such as `takes [old]`, is taken literally.
        """
        segments = re.finditer(r"/[^/]*[*?\[][^/]*", self.root)
        wildcard_segment = next(
            (segment for segment in segments if not os.path.isdir(self.root[: segment.end()])), None
        )
        if not wildcard_segment or _QUERY_PATTERN.search(self.root):
            return []
        base = Location(self.root[: wildcard_segment.start()] or "/")
        prefix = base._call("list", lambda _, path: path.rstrip("/") + "/")

        def find_matches(fs: Any, path: str) -> list[str]:
            fs.invalidate_cache()
            return fs.glob(path.replace(prefix, glob.escape(prefix), 1))

        matches = self._call("list", find_matches)
        return [Location(f"{base.root.rstrip('/')}/{match.removeprefix(prefix)}") for match in matches]

    def open(self) -> Any:
        """Open the file for seekable binary reading, for libraries that need a file object."""
        return self._call("read", lambda fs, path: fs.open(path, "rb"))

    def read(self) -> bytes:
        """Return the content of the file."""
        return self._call("read", lambda fs, path: fs.cat_file(path))

    def read_range(self, start: int, stop: int) -> np.ndarray:
        """Return the bytes from offset `start` up to `stop`, as uint8 with shape (stop - start,).

        Raises:
            ShortReadError: The file ends before `stop`.
        """

        def read_bytes(fs: Any, path: str) -> np.ndarray:
            if self.local_path:  # numpy's buffers get huge pages, which fill several times faster than those of `bytes`
                return np.fromfile(path, np.uint8, stop - start, offset=start)
            return np.frombuffer(fs.cat_file(path, start=start, end=stop), np.uint8)

        data = self._call("read", read_bytes)
        if len(data) != stop - start:
            raise ShortReadError(
                f"cannot read {self}: expected {stop - start} bytes at offset {start}, got {len(data)}"
            )
        return data

    def write(self, *pieces: Bytes) -> None:
        """Replace the file atomically and durably with the concatenation of `pieces`."""

        def write_file(fs: Any, path: str) -> None:
            if self.local_path:
                with atomic_write.open_atomic(self.local_path) as file:
                    file.writelines(pieces)
            else:
                self._upload(fs, path, b"".join(pieces))

        self._call("write", write_file)

    def write_concatenation(self, header: bytes, byte_ranges: Sequence[ByteRange], trailer: bytes = b"") -> None:
        """Replace the file atomically and durably with `header`, `byte_ranges` and `trailer`, in constant memory."""

        def iterate_pieces() -> Iterator[Bytes]:
            yield header
            for source, start, stop in byte_ranges:
                for offset in range(start, stop, COPY_BYTES):
                    yield source.read_range(offset, min(offset + COPY_BYTES, stop)).data
            if trailer:
                yield trailer

        def write_file(fs: Any, path: str) -> None:
            if self.local_path:
                with atomic_write.open_atomic(self.local_path) as file:
                    for piece in iterate_pieces():
                        file.write(piece)
                        atomic_write.sync_descriptor(file.fileno())  # one large sync would delay other files' syncs
            elif fs.async_impl:
                _upload_stream(fs, path, iterate_pieces())
            else:  # fsspec's memory filesystem shows a file while it is open
                self._upload(fs, path, b"".join(iterate_pieces()))

        self._call("write", write_file)

    def create_exclusive(self, data: bytes) -> None:
        """Write `data` to a new file. Of concurrent callers, all but one get `PathExistsError`."""

        def write_file(fs: Any, path: str) -> None:
            if self.local_path:
                atomic_write.create_file(self.local_path, data)
                return
            try:
                self._upload(fs, path, data, mode="create")
            except OSError as error:
                # s3fs recognizes a failed condition only by the exact error message of AWS.
                if get_http_status(error) == HTTPStatus.PRECONDITION_FAILED:
                    raise FileExistsError from None
                if get_http_status(error) == HTTPStatus.NOT_IMPLEMENTED:
                    raise NotImplementedError(NO_CONDITIONAL_PUT) from None
                raise

        self._call("write", write_file)

    def create_directory(self) -> None:
        """Create the directory and its parents. This does nothing for a URL."""
        if local := self.local_path:
            self._call("create", lambda *_: atomic_write.create_directory(local))

    def remove(self) -> None:
        """Remove the file, or the directory and its contents, if it exists."""
        if not (entry := self.stat()):
            return

        def delete_path(fs: Any, path: str) -> None:
            if self.local_path:
                fs.rm(path, recursive=True)
            elif not entry.is_directory:
                fs.rm_file(path)
            elif re.search(r"[*?\[]", path):  # `rm` would take the name for a pattern, and match other paths
                for file in fs.find(path):
                    fs.rm_file(file)
            else:
                fs.rm(path, recursive=True)

        with contextlib.suppress(PathNotFoundError):
            self._call("remove", delete_path)

    @staticmethod
    def _upload(fs: Any, path: str, data: bytes, **options: str) -> None:
        if not fs.async_impl:  # object stores have no directories, and s3fs would create a mistyped bucket
            fs.makedirs(path.rpartition("/")[0], exist_ok=True)
        fs.pipe_file(path, data, **options)

    def _call[T](self, verb: str, action: Callable[[Any, str], T]) -> T:
        """Call `action(filesystem, path)`, and retry transient errors. `verb` names the operation in messages."""
        delays = iter(RETRY_DELAYS)
        while True:
            try:
                return action(*self._resolve_filesystem())
            except StoreError:  # of another location that `action` reads
                raise
            except Exception as error:  # every error is translated, because its text can hold credentials
                is_retried = is_transient(unwrap_error(error), is_local=bool(self.local_path))
                if not is_retried or (delay := next(delays, None)) is None:
                    raise self._translate_error(verb, unwrap_error(error)) from None
            time.sleep(delay)

    def _translate_error(self, verb: str, error: BaseException) -> StoreError:
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            cause = self._redact_credentials(error) if verb == "write" else "it does not exist"
            return PathNotFoundError(f"cannot {verb} {self}: {cause}")
        if isinstance(error, FileExistsError):
            return PathExistsError(f"cannot {verb} {self}: it exists")
        return StoreError(f"cannot {verb} {self}: {self._redact_credentials(error)}")

    def _resolve_filesystem(self) -> tuple[Any, str]:
        """Return the fsspec filesystem, and the path of this location in it."""
        if local := self.local_path:
            return fsspec.filesystem("file"), str(local)
        if self.protocol in HTTP_PROTOCOLS:
            from spikeline.storage.filesystem.http_filesystem import HttpFileSystem

            return HttpFileSystem(), "/".join((self.root, *(quote(os.fsencode(part)) for part in self.parts)))
        fs, root = fsspec.url_to_fs(self.root)
        return fs, "/".join((root, *self.parts))

    def _redact_credentials(self, error: BaseException) -> str:
        text = getattr(error, "strerror", None) or str(error) or type(error).__name__
        text = _QUERY_PATTERN.sub(r"\1", _LOGIN_PATTERN.sub("", text))
        for secret in (login.rpartition(":")[2] for login in _LOGIN_PATTERN.findall(self.root)):
            if secret:
                text = text.replace(secret, "***").replace(unquote(secret), "***")
        return text


def remove_files(files: Sequence[Location]) -> None:
    """Remove those of `files` that exist. They have the same `root`, and S3 takes one request for each 1,000."""

    def delete_paths(fs: Any, root: str) -> None:
        paths = ["/".join((root, *file.parts)) for file in files]
        if fs.async_impl and not any(re.search(r"[*?\[]", path) for path in paths):  # `rm` expands patterns
            with contextlib.suppress(FileNotFoundError):
                fs.rm(paths)
            return
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                fs.rm_file(path)

    if files:
        Location(files[0].root)._call("remove", delete_paths)


def _upload_stream(fs: Any, path: str, pieces: Iterator[Bytes]) -> None:
    """Upload `pieces` to an object store, where the object appears only if all of them arrive."""
    file = fs.open(path, "wb")
    try:
        for piece in pieces:
            file.write(piece)
    except BaseException:
        file.closed = True  # `close`, which the finalizer calls, would publish the incomplete object
        file.discard()
        raise
    file.close()


def _split_chain(root: str) -> tuple[str, str, str]:
    """Split a chained URL into the prefix, the link that names the file, and the suffix. A path is one link."""
    match = _NAMING_LINK_PATTERN.fullmatch(root)
    return (match["before"], match["link"], match["after"] or "") if match else ("", root, "")


def _build_file_info(info: dict[str, Any]) -> FileInfo:
    if info.get("islink") and os.path.exists(info["name"]):
        target = os.stat(info["name"])
        is_directory = os.path.isdir(info["name"])
        info = info | {
            "type": "directory" if is_directory else "file",
            "size": target.st_size,
            "mtime": target.st_mtime,
        }
    version = next((info[key] for key in VERSION_KEYS if info.get(key)), "")
    name = info.get("basename") or info["name"].rstrip("/").rpartition("/")[2]
    return FileInfo(name, info["type"] == "directory", info.get("size") or 0, str(version))
