"""The FastAPI application and its HTTP server. Each request's host, origin, token and size are checked here."""

import socket
from asyncio import to_thread
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from hashlib import sha256
from hmac import compare_digest
from ipaddress import ip_address
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import uvicorn
from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from python_multipart.exceptions import FormParserError
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pipecfg import __version__
from pipecfg.errors import Fault, PipelineError
from pipecfg.server import triggers, workbench
from pipecfg.server.api import editor, pipelines, runs, strategies
from pipecfg.server.errors import ApiError
from pipecfg.server.http import error_response, too_large, validation_error
from pipecfg.server.service import Catalogue, Service
from pipecfg.server.settings import MAX_BODY, Settings
from pipecfg.state.history.runs import HistoryError

_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'; sandbox",
}


class SecurityMiddleware:
    """Rejects requests that fail a check, and adds each security header that a route has not set itself."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._token = app, sha256(settings.token.encode()).digest()
        self._host_names = {name.lower() for name in ("localhost", settings.host, *settings.hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        size = 0

        async def receive_within_limit() -> Message:
            nonlocal size
            message = await receive()
            if (size := size + len(message.get("body", b""))) > MAX_BODY:
                raise too_large(MAX_BODY)
            return message

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        error = self._rejection(scope["path"], Headers(scope=scope))
        return await (error_response(error) if error else self._app)(scope, receive_within_limit, send_with_headers)

    def _rejection(self, path: str, headers: Headers) -> ApiError | None:
        host = headers.get("host", "").lower()
        if not self._is_allowed_host(host):
            return ApiError(403, "the server does not answer to this host name; the operator can add --allow-host")
        if headers.get("origin", f"http://{host}").lower() not in (f"http://{host}", f"https://{host}"):
            return ApiError(403, "a page of another origin may not use this server")
        if f"{path}/".startswith("/api/") and not self._has_token(headers):
            message = "send the server's token as 'Authorization: Bearer TOKEN', or in the header 'apitoken'"
            return ApiError(401, message, {"WWW-Authenticate": "Bearer"})
        return too_large(MAX_BODY) if int(headers.get("content-length", 0)) > MAX_BODY else None

    def _is_allowed_host(self, host: str) -> bool:
        """Allow the configured names and any IP address, since only a name can be pointed here by someone else."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._host_names or bool(ip_address(name))
        except ValueError:
            return False

    def _has_token(self, headers: Headers) -> bool:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        offered = headers.get("apitoken", ""), bearer.strip() if scheme.lower() == "bearer" else ""
        return any(token and compare_digest(sha256(token.encode("latin-1")).digest(), self._token) for token in offered)


class Refusal(BaseModel):
    error: str
    faults: list[Fault]


def create_app(service: Service) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_app: FastAPI) -> AsyncIterator[None]:
        with triggers.run_triggers(service):
            yield

    app = FastAPI(
        title="pipecfg",
        version=__version__,
        lifespan=lifespan,
        openapi_url="/api/openapi.json",
        docs_url=None,  # those pages fetch their scripts from elsewhere
        redoc_url=None,
        redirect_slashes=False,
    )
    app.state.service, app.state.catalogue = service, Catalogue(service)
    api = APIRouter(prefix="/api", responses={"4XX": {"model": Refusal, "description": "A fault or a refusal"}})
    for router in (
        pipelines.router,
        editor.files_router,
        pipelines.posted_router,
        strategies.router,
        runs.router,
        runs.outputs_router,
        editor.router,
    ):
        api.include_router(router)
    for router in (api, triggers.router(service), workbench.router()):
        app.include_router(router)
    for kind in (HTTPException, RequestValidationError, FormParserError, ClientDisconnect, HistoryError, OSError):
        app.add_exception_handler(kind, _handle_error)
    app.add_middleware(SecurityMiddleware, settings=service.settings)
    _declare_security_schemes(app)
    return app


async def _handle_error(_request: Request, error: Exception) -> Response:
    match error:
        case HTTPException():
            return error_response(error)
        case RequestValidationError() if error.errors()[0]["loc"] == ("path", "id"):
            return error_response(ApiError(404, "there is no such run"))
        case RequestValidationError():
            return error_response(validation_error(error.errors()))
        case FormParserError() | ClientDisconnect():
            return error_response(ApiError(400, "the body is malformed or cut short"))
        case FileNotFoundError():
            return error_response(ApiError(404, "it is no longer there"))
    return error_response(ApiError(503, f"the server cannot use its files: {getattr(error, 'strerror', error)}"))


def _declare_security_schemes(app: FastAPI) -> None:
    default_openapi = app.openapi
    schemes = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "apitoken": {"type": "apiKey", "in": "header", "name": "apitoken"},
    }

    def openapi() -> dict[str, Any]:
        document = default_openapi()
        document["components"]["securitySchemes"] = schemes
        return document | {"security": [{name: []} for name in schemes]}

    app.openapi = openapi  # type: ignore[method-assign]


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
