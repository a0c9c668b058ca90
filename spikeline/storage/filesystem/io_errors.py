"""Classifies the errors of fsspec's backends, without importing those backends."""

from __future__ import annotations

import errno
from http import HTTPStatus

# Client libraries whose errors for a failed request do not derive from OSError.
CLIENT_PACKAGES = frozenset({"aiohttp", "aiobotocore", "botocore", "gcsfs", "google", "azure", "ftplib", "paramiko"})
PERMANENT_ERRORS = (
    FileNotFoundError,
    FileExistsError,
    NotADirectoryError,
    IsADirectoryError,
    PermissionError,
    ValueError,
)
TRANSIENT_CLIENT_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.CONFLICT, HTTPStatus.TOO_MANY_REQUESTS)


def unwrap_error(error: BaseException) -> BaseException:
    """Return the error of the request itself, where fsspec's HTTP `info` has reported it as a missing file."""
    cause = error.__cause__
    if (
        isinstance(error, FileNotFoundError)
        and cause
        and (_is_from_package(cause, {"aiohttp"}) or type(cause) is TimeoutError)
    ):
        return error if get_http_status(cause) in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE) else cause
    return error


def get_http_status(error: BaseException | None) -> int | None:
    """Return the status of the response that caused `error`, if aiohttp or botocore received one."""
    if error is None:
        return None
    if isinstance(status := getattr(error, "status", None), int):
        return status
    if isinstance(response := getattr(error, "response", None), dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return get_http_status(error.__cause__)


def is_transient(error: BaseException, *, is_local: bool) -> bool:
    """Return whether `error` is an I/O error that a retry may avoid. `is_local` is true for a mounted filesystem."""
    if is_local:  # NFS gives ESTALE when another client replaces a file between `open` and `read`
        return isinstance(error, OSError) and error.errno == errno.ESTALE
    if isinstance(error, PERMANENT_ERRORS):
        return False
    if isinstance(error, OSError):
        return error.errno != errno.ENOSYS
    if status := get_http_status(error):
        return status >= HTTPStatus.INTERNAL_SERVER_ERROR or status in TRANSIENT_CLIENT_STATUSES
    return isinstance(error, EOFError) or _is_from_package(error, CLIENT_PACKAGES)


def _is_from_package(error: BaseException, packages: frozenset[str] | set[str]) -> bool:
    return type(error).__module__.partition(".")[0] in packages
