"""Denies other users of the machine access to the viewer."""

from __future__ import annotations

import secrets

from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send


class TokenMiddleware:
    """Rejects every request whose path does not start with `/TOKEN`.

    The page's relative URLs inherit the token. A cookie would be sent to every port of the host, and so to other
    users' servers.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        first_segment = scope["raw_path"].removeprefix(b"/").partition(b"/")[0]
        if secrets.compare_digest(first_segment, self._token):
            await self._app(scope, receive, send)
        else:
            response = PlainTextResponse("Open the whole URL that `spikeline view` printed, with its token.", 403)
            await response(scope, receive, send)
