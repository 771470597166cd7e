"""An OpenAI-compatible server. FastAPI loads only when it starts."""

import os
import socket
import sys
from contextlib import closing
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from mobe_runtime.errors import MobeError
from mobe_runtime.model import load

KEY_VARIABLE = "MOBE_API_KEY"
_DRAIN_SECONDS = 300


@dataclass(frozen=True)
class ServerOptions:
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = None
    slots: int = 8  # requests that generate together
    queue: int = 64  # more that may wait
    context: int = 8192  # tokens in a request, unless the model has fewer

    def __post_init__(self) -> None:
        if not 0 <= self.port < 2**16:
            raise MobeError(f"--port must be from 0 to 65535, not {self.port}.")
        if self.slots < 1 or self.queue < 0 or self.context < 2:
            raise MobeError("--slots must be at least 1, --queue 0, and --context 2.")


def _bound(options: ServerOptions) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(options.host, options.port)[0]
        if not options.api_key and not ip_address(address[0]).is_loopback:
            raise MobeError(
                f"--host {options.host} is open to other machines, so it needs a key: set "
                f"{KEY_VARIABLE}, or pass --api-key."
            )
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise MobeError(f"Cannot listen on {options.host}:{options.port}: {error}.") from error


def serve(
    model: str | os.PathLike[str], threads: int | None = None, device: str = "cpu", **options: Any
) -> None:
    """Until SIGTERM or Ctrl-C, after which it finishes its requests.

    `options` are the fields of `ServerOptions`.
    """
    import uvicorn

    from mobe_runtime.server.app import make_app
    from mobe_runtime.server.engine import Engine

    settings = ServerOptions(**options)
    with (
        _bound(settings) as listener,
        closing(Engine(load(model, threads, device), settings)) as engine,
    ):
        host, port = listener.getsockname()[:2]
        address = f"[{host}]" if ":" in host else host
        print(f"Serving {model} at http://{address}:{port}/v1", file=sys.stderr, flush=True)
        app = make_app(engine, Path(model).stem, settings.api_key)
        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_DRAIN_SECONDS)
        uvicorn.Server(config).run([listener])
