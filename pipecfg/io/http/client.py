"""Sends requests: follows redirects, obeys Retry-After, and sends credentials only to the step's own server."""

import asyncio
import logging
from asyncio import sleep
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING, Self

from pipecfg.errors import DataError
from pipecfg.io.http.request import QueryPair, RequestSpec, is_http_url, query_pairs, with_query
from pipecfg.io.http.response import HttpResponse, read_body, retry_after
from pipecfg.io.locations import public_url
from pipecfg.protocols import StepContext
from pipecfg.security.confinement import guard
from pipecfg.text import truncate

if TYPE_CHECKING:
    from ssl import SSLContext

    from httpx import URL

DEFAULT_HEADERS = {"user-agent": "pipecfg", "accept": "*/*", "accept-encoding": "gzip"}
MAX_REDIRECTS = 10
MAX_RETRIES, MAX_WAIT_SECONDS = 5, 60

_is_sending = ContextVar("is_sending", default=False)
logging.getLogger("httpx").addFilter(lambda record: not _is_sending.get())


@contextmanager
def without_httpx_log() -> Iterator[None]:
    """Keep httpx from logging within the block, since it logs each URL whole, with its signature or token."""
    token = _is_sending.set(True)
    try:
        yield
    finally:
        _is_sending.reset(token)


class StatusError(DataError):
    """A server answered with a status that is no success."""

    status = 0


def _checked_url(url: "URL") -> "URL":
    """Check a URL that is about to be called, and return it without its login and fragment.

    Every URL passes here: the step's own, each redirect and each next link.
    """
    if not is_http_url(url):
        raise DataError(f"the server points to a '{url.scheme}:' address, which is no http:// or https:// URL")
    guard().url(str(url))
    return url.copy_with(userinfo=b"", fragment=None)


class HttpClient:
    """Sends a step's requests. It builds each one itself, so httpx adds no cookies."""

    def __init__(self, spec: RequestSpec, timeout: float, context: StepContext) -> None:
        import httpx

        self.spec, self.context, self._timeout = spec, context, timeout
        self._client = httpx.AsyncClient(verify=ssl_context(), timeout=None)
        self._has_left_origin = False  # reset for each page; another server must not direct the credentials

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._client.aclose()

    async def fetch(self, url: "URL") -> HttpResponse:
        """Follow any redirects and return the successful response, or raise `DataError`."""
        method, has_body, self._has_left_origin = self.spec.method, self.spec.body is not None, False
        for _ in range(MAX_REDIRECTS + 1):
            response = await self._send_with_retry_after(method, url, has_body)
            if not response.raw.has_redirect_location:
                if response.raw.status_code >= 300:
                    raise self._status_error(response)
                return response
            url, status = self.resolve_link(response, response.raw.headers["location"]), response.raw.status_code
            if method != "HEAD" and (status == 303 or (status, method) == (302, "POST")):
                method, has_body = "GET", False
            elif method not in ("GET", "HEAD") and status not in (307, 308):
                raise DataError(f"{response.label} has moved to {public_url(str(url))}; a {method} is not sent twice")
        raise DataError(f"{public_url(str(self.spec.url))} redirects more than {MAX_REDIRECTS} times")

    def resolve_link(self, response: HttpResponse, link: str) -> "URL":
        """Return the absolute URL of a link in a response."""
        import httpx

        try:
            url = response.url.join(link)
            is_http_url(url)  # a host's name is decoded only when it is read
            return url
        except (httpx.InvalidURL, ValueError):
            pass
        raise DataError(f"{response.label} points to an address that is not valid")

    async def _send_with_retry_after(self, method: str, url: "URL", has_body: bool) -> HttpResponse:
        """Send a request, and repeat a GET for as long as a busy server asks for a short wait."""
        response = await self._send(method, url, has_body)
        for _ in range(MAX_RETRIES):
            if method != "GET" or (seconds := retry_after(response.raw)) is None:
                break
            if seconds > MAX_WAIT_SECONDS:
                detail = f", and a wait of {seconds:,.0f} seconds (the limit is {MAX_WAIT_SECONDS})"
                raise self._status_error(response, detail)
            self.context.log.info(f"{response.label} is busy; waiting {seconds:.0f} seconds, as it asks")
            await sleep(seconds)
            response = await self._send(method, url, has_body)
        return response

    async def _send(self, method: str, url: "URL", has_body: bool) -> HttpResponse:
        """Send one request, and read its whole body."""
        import httpx

        url, body = _checked_url(url), self.spec.body if has_body else None
        headers = DEFAULT_HEADERS | ({"content-type": body.mime_type} if body else {})
        self._has_left_origin = self._has_left_origin or not self.spec.is_same_origin(url)
        if not self._has_left_origin:
            headers |= self.spec.headers
        elif body or method not in ("GET", "HEAD"):
            raise DataError(
                f"the {method} is pointed to another server, {public_url(str(url))}; it is sent only to 'url'"
            )
        else:
            url = self._without_credentials(url)
        request = httpx.Request(
            method, url, headers=httpx.Headers(headers, "utf-8"), content=body.data if body else None
        )
        was_sent = True
        try:
            async with asyncio.timeout(self._timeout):  # httpx's own timeouts start anew with each byte
                with without_httpx_log():
                    raw = await self._client.send(request, stream=True)
                try:
                    return HttpResponse(url, raw, await read_body(raw))
                finally:
                    await raw.aclose()
        except TimeoutError:
            problem = f"it timed out, with no whole reply in {self._timeout:g} seconds; 'timeout' allows more"
        except httpx.ConnectError as error:
            problem, was_sent = f"cannot connect: {error}", False
        except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
            problem = str(error) or "the connection was lost"
        failure = DataError(f"{method} {public_url(str(url))} failed: {self._excerpt(problem)}")
        failure.may_have_acted = was_sent
        raise failure

    def _without_credentials(self, url: "URL") -> "URL":
        """Remove the step's parameters and secrets from a link's query, into which a server may have copied them."""

        def is_private(pair: QueryPair) -> bool:
            return pair in self.spec.params or self.context.mask(pair[1]) != pair[1]

        if names := [pair[0] for pair in query_pairs(url) if is_private(pair)]:
            self.context.log.warning(f"{public_url(str(url))} is another server, so it is not sent: {', '.join(names)}")
            return with_query(url, drop=is_private)
        return url

    def _status_error(self, response: HttpResponse, detail: str = "") -> DataError:
        start = self._excerpt(response.body[:20_000].decode(errors="replace"))
        status = response.raw.status_code
        error = StatusError(f"{response.label} answered with status {status}{detail}{start and ': '}{start}")
        error.status = status
        return error

    def _excerpt(self, text: str) -> str:
        """Return a server's text, redacted and shortened. Shortening it first could show half of a secret."""
        return truncate(" ".join(self.spec.redact(self.context.mask(text)).split()), 300)


@cache
def ssl_context() -> "SSLContext":
    """Return the certificates that httpx or the system trusts. They are loaded once, since that is slow."""
    import httpx

    context = httpx.create_ssl_context()
    context.load_default_certs()
    return context
