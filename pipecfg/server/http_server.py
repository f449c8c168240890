"""Bind the socket and run the HTTP server."""

import socket
from asyncio import to_thread
from pathlib import Path

import uvicorn

from pipecfg.errors import PipelineError
from pipecfg.server.app import create_app
from pipecfg.server.service import Service
from pipecfg.server.settings import Settings


class Server(uvicorn.Server):
    """A server that binds its port and starts its workers as soon as it is created."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        try:
            self.service = Service(folder, settings)
        except OSError as error:
            raise PipelineError(f"{error.filename} cannot be used: {error.strerror}; set PIPECFG_HOME") from None
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        self._socket = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
        try:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._socket.bind((settings.host, settings.port))
        except OSError as error:
            self._socket.close()
            self.service.close()
            advice = "choose another --port or --host"
            raise PipelineError(f"cannot listen on {host}:{settings.port}: {error.strerror}; {advice}") from None
        self._socket.listen()
        self.url = f"http://{host}:{self._socket.getsockname()[1]}"
        config = uvicorn.Config(
            create_app(self.service),
            ws="none",
            log_level="warning",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_graceful_shutdown=2,
        )
        super().__init__(config)

    def serve_forever(self) -> None:
        try:
            self.run([self._socket])
        finally:
            self.service.close()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await to_thread(self.service.close)  # first, so that those who wait for a run get their answer
        await super().shutdown(sockets)
