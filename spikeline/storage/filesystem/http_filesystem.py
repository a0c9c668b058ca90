"""fsspec's HTTP filesystem, with bounded range reads and with directories."""

from __future__ import annotations

from http import HTTPStatus
from typing import Any
from urllib.parse import unquote, urlsplit

from fsspec.asyn import sync_wrapper
from fsspec.implementations.http import HTTPFileSystem

from spikeline.storage.filesystem.io_errors import get_http_status, unwrap_error

# The statuses that servers without index pages return for a directory.
NO_INDEX_STATUSES = (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)


class HttpFileSystem(HTTPFileSystem):  # type: ignore[misc]
    """A URL is a directory if it redirects to a trailing slash, or if it is no data file and has a `zarr.json`."""

    async def _info(self, url: str, **options: Any) -> dict[str, Any]:
        directory = {"name": url, "size": 0, "type": "directory"}
        try:
            info = await super()._info(url, **options)
        except FileNotFoundError as error:
            if get_http_status(unwrap_error(error)) in NO_INDEX_STATUSES and await self._is_zarr_node(url):
                return directory
            raise
        is_page = info.get("mimetype") == "text/html"
        if is_page and (urlsplit(info["url"]).path.endswith("/") or await self._is_zarr_node(url)):
            return directory
        if info["size"] is None:
            raise ValueError("the server sends no Content-Length; download the file first")
        return info

    async def _ls(self, url: str, detail: bool = True, **options: Any) -> list[Any]:
        try:
            entries = await super()._ls(url, detail=detail, **options)
        except Exception as error:
            has_no_index = isinstance(error, FileNotFoundError) or get_http_status(error) in NO_INDEX_STATUSES
            if has_no_index and await self._is_zarr_node(url):
                raise ValueError("the server has no index pages; name the recording, as in STORE/RECORDING") from None
            raise
        return [entry | {"basename": _get_basename(entry["name"])} for entry in entries] if detail else entries

    async def _cat_file(self, url: str, start: int | None = None, end: int | None = None, **options: Any) -> bytes:
        if start is None or end is None or start == end:
            return await super()._cat_file(url, start, end, **options)
        options = self.kwargs | options
        headers = options.pop("headers", {}) | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        session = await self.set_session()
        async with session.get(self.encode_url(url), headers=headers, **options) as response:
            if response.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return b""
            if response.status == HTTPStatus.NOT_FOUND:
                raise FileNotFoundError(url)
            response.raise_for_status()
            is_whole_file_in_range = start == 0 and (response.content_length or end + 1) <= end
            if response.status != HTTPStatus.PARTIAL_CONTENT and not is_whole_file_in_range:
                raise ValueError("the server ignores Range requests; download the file first")
            return await response.read()

    ls = sync_wrapper(_ls)  # the base class binds its own `_ls` in the same way

    async def _is_zarr_node(self, url: str) -> bool:
        if urlsplit(url).query or url.endswith("/zarr.json"):
            return False
        try:
            await super()._info(f"{url}/zarr.json")
        except FileNotFoundError as error:
            if get_http_status(unwrap_error(error)) in NO_INDEX_STATUSES:
                return False
            raise
        return True


def _get_basename(url: str) -> str:
    return unquote(url.rstrip("/").rpartition("/")[2], errors="surrogateescape")
