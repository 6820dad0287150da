"""The dashboard as a server of its own."""

from __future__ import annotations

import socket
from collections.abc import Callable

import uvicorn

from ..app import Queuety
from ..core.errors import ConfigurationError
from .login import TokenLogin
from .site import Dashboard


async def serve(app: Queuety, host: str, port: int, token: str, announce: Callable[[str], object]) -> None:
    """Serve until SIGTERM or Ctrl-C. Once it is listening, `announce` is given the URL, token included."""
    is_v6 = ":" in host
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if is_v6 else socket.AF_INET)
    except OSError as error:
        raise ConfigurationError(f"cannot listen: {error.strerror}; choose another --host or --port") from None
    with listener:
        async with app:
            port = listener.getsockname()[1]
            site = TokenLogin(Dashboard(app, authorize=lambda request: True), token)
            # An access log would hold the token.
            config = uvicorn.Config(
                site, access_log=False, log_level="warning", lifespan="off", ws="none", timeout_graceful_shutdown=3
            )
            announce(f"http://{f'[{host}]' if is_v6 else host}:{port}/?token={token}")
            await uvicorn.Server(config).serve([listener])
