"""The viewer's web server."""

from __future__ import annotations

import os
import secrets
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import uvicorn
from pydantic import ValidationError, validate_call
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from spikeline.errors import ResourceError, SpikelineError
from spikeline.storage.viewer.access import TokenMiddleware
from spikeline.storage.viewer.catalog import Catalog, escape_name
from spikeline.storage.viewer.descriptions import describe_display_settings
from spikeline.storage.viewer.handlers import RequestHandlers

LOOPBACK = "127.0.0.1"
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'; base-uri 'none'; form-action 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",  # other sites' pages cannot embed a frame
    "Referrer-Policy": "no-referrer",  # the URL holds the token
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Viewer:
    """A web server. It listens on loopback from construction, and responds during `serve`.

    Args:
        catalog: The outputs to serve.
        port: The TCP port; 0 selects a free one.

    Attributes:
        url: The address of the page, including its access token.
    """

    def __init__(self, catalog: Catalog, port: int = 0) -> None:
        token = secrets.token_hex(24)
        app = _build_application(RequestHandlers(catalog), token)
        try:
            self._socket = socket.create_server((LOOPBACK, port))
        except OSError as error:
            raise ResourceError(f"cannot listen on port {port}: {os.strerror(error.errno or 0)}") from None
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a small response waits 40 ms
        self.url = f"http://{LOOPBACK}:{self._socket.getsockname()[1]}/{token}/"
        config = uvicorn.Config(app, log_level="warning", headers=list(HEADERS.items()), lifespan="off", ws="none")
        self._server = uvicorn.Server(config)

    def serve(self) -> None:
        """Handle requests until `stop` is called or the process is interrupted."""
        with self._socket:
            self._server.run([self._socket])

    def stop(self) -> None:
        """Make `serve` return. It can be called from any thread."""
        self._server.should_exit = True


def _build_application(handlers: RequestHandlers, token: str) -> Starlette:
    handlers_by_path: dict[str, Callable[..., Any]] = {
        "/api/recordings": handlers.list_recordings,
        "/api/outputs": handlers.list_outputs,
        "/api/difference": handlers.describe_difference,
        "/api/exposure": handlers.estimate_exposure,
        "/api/frame": handlers.render_frame,
        "/api/table-rows": handlers.read_table_rows,
        "/api/track-boxes": handlers.read_track_boxes,
        "/api/trace": handlers.read_trace,
        "/api/display-settings": describe_display_settings,
    }
    routes = [Route(path, _build_endpoint(handler)) for path, handler in handlers_by_path.items()]
    static_files = Mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))
    # With DNS rebinding, only the Host header distinguishes the requests of another site's page.
    host_check = Middleware(TrustedHostMiddleware, allowed_hosts=[LOOPBACK, "localhost"])
    return Starlette(
        routes=[Mount(f"/{token}", routes=[*routes, static_files])],
        middleware=[host_check, Middleware(TokenMiddleware, token)],
    )


def _build_endpoint(handler: Callable[..., Any]) -> Callable[[Request], Response]:
    validated_handler = validate_call(handler)

    def handle_request(request: Request) -> Response:
        try:
            result = validated_handler(**request.query_params)
        except ValidationError as error:
            return PlainTextResponse(
                "; ".join(f"{detail['loc'][0]}: {detail['msg']}" for detail in error.errors()), 400
            )
        except SpikelineError as error:
            return PlainTextResponse(escape_name(str(error)), 400)
        return Response(result, media_type="image/png") if isinstance(result, bytes) else JSONResponse(result)

    return handle_request
