"""`spikeline.view`."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable
from typing import Self

from spikeline.core.units import parse_names
from spikeline.errors import ParameterError
from spikeline.parameters import format_parameter
from spikeline.storage.exports.references import OutputReference
from spikeline.storage.filesystem.location import Location
from spikeline.storage.viewer.catalog import Catalog
from spikeline.storage.viewer.server import Viewer

MAX_PORT = 65535


class RunningViewer:
    """The result of `view`: a server on a background thread. As a context manager, it closes on exit.

    Attributes:
        url: The address to open in a browser. It contains the access token.
    """

    def __init__(self, server: Viewer) -> None:
        self.url = server.url
        self._server = server
        self._thread = threading.Thread(target=server.serve, name="spikeline-viewer", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Block until the viewer is closed."""
        self._thread.join()

    def close(self) -> None:
        """Stop the server and release its port. Further calls have no effect."""
        self._server.stop()
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<spikeline viewer at {self.url}>" if self._thread.is_alive() else "<spikeline viewer, closed>"

    def _repr_html_(self) -> str | None:
        """Return a link for Jupyter. The page's security policy forbids an iframe."""
        return f'<a href="{self.url}" target="_blank">{self.url}</a>' if self._thread.is_alive() else None


def view(
    store: str | os.PathLike[str],
    *other_stores: str | os.PathLike[str],
    add: str | Iterable[str] = "",
    port: int = 0,
) -> RunningViewer:
    """Start a private web server that plays and compares outputs, and return immediately.

    The server runs until it is closed or the process exits.

    Args:
        store: The path or URL of a store, which a run may still be writing.
        *other_stores: Stores whose outputs are shown beside those of the recording of the same name.
        add: Single outputs to show too, as `STORE:OUTPUT` or `STORE:RECORDING/OUTPUT`, in a list or separated by
            commas.
        port: The port on 127.0.0.1; 0 selects a free port.

    Raises:
        StoreError: A store cannot be opened.
        ParameterError: One of `other_stores` has no recording in common with `store`, or `add` names no output.
    """
    if port not in range(MAX_PORT + 1):
        raise ParameterError(f"{format_parameter('port')} must be from 0 to {MAX_PORT}, not {port!r}")
    references = [OutputReference.parse(name) for name in parse_names(add or ())]
    catalog = Catalog(Location.from_path(store), [*map(Location.from_path, other_stores)], references)
    return RunningViewer(Viewer(catalog, port))
