"""The middleware that checks each request's host, origin, token and size."""

from hashlib import sha256
from hmac import compare_digest
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pipecfg.server.errors import ApiError
from pipecfg.server.responses import error_response
from pipecfg.server.settings import MAX_BODY, Settings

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
        return any(each and compare_digest(sha256(each.encode("latin-1")).digest(), self._token) for each in offered)


def too_large(limit: int) -> ApiError:
    return ApiError(413, f"the body is too large: the limit is {limit:,} bytes")
