"""Sends requests: follows redirects, waits when it is told to, and keeps credentials at home."""

import asyncio
from asyncio import sleep
from functools import cache
from typing import TYPE_CHECKING, Self

from pipecfg.errors import DataError
from pipecfg.io.http.request import Ask, Pair, is_web, query_of, with_query
from pipecfg.io.http.response import Reply, body_of
from pipecfg.io.locations import public_url
from pipecfg.protocols import StepContext
from pipecfg.security.confinement import guard

if TYPE_CHECKING:
    from ssl import SSLContext

    from httpx import URL, AsyncHTTPTransport

DEFAULT_HEADERS = {"user-agent": "pipecfg", "accept": "*/*", "accept-encoding": "gzip"}
MAX_REDIRECTS = 10
MAX_WAITS, MAX_WAIT_SECONDS = 5, 60


def destination(url: "URL", context: StepContext) -> "URL":
    """Every URL passes here just before it is called: the step's own, each redirect and each next link."""
    if not is_web(url):
        raise DataError(f"the server points to a '{url.scheme}:' address, which is no http:// or https:// URL")
    guard().url(str(url))
    return url.copy_with(userinfo=b"", fragment=None)


class Sender:
    """It uses httpx's transports, since httpx's client logs each URL whole and keeps cookies."""

    def __init__(self, ask: Ask, timeout: float, context: StepContext) -> None:
        self.ask, self.context, self._timeout = ask, context, timeout
        self._transports: dict[str | None, AsyncHTTPTransport] = {}  # by proxy
        self._has_left = False  # until the next page, so that another server cannot aim the credentials

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        for transport in self._transports.values():
            await transport.aclose()

    async def fetch(self, url: "URL") -> Reply:
        """The successful reply at the end of any redirects."""
        method, has_body, self._has_left = self.ask.method, self.ask.body is not None, False
        for _ in range(MAX_REDIRECTS + 1):
            reply = await self._patiently(method, url, has_body)
            if not reply.head.has_redirect_location:
                if reply.head.status_code >= 300:
                    raise self._refusal(reply)
                return reply
            url, status = self.linked(reply, reply.head.headers["location"]), reply.head.status_code
            if method != "HEAD" and (status == 303 or (status, method) == (302, "POST")):
                method, has_body = "GET", False
            elif method not in ("GET", "HEAD") and status not in (307, 308):
                raise DataError(f"{reply.label} has moved to {public_url(str(url))}; a {method} is not sent twice")
        raise DataError(f"{public_url(str(self.ask.url))} redirects more than {MAX_REDIRECTS} times")

    def linked(self, reply: Reply, link: str) -> "URL":
        import httpx

        try:
            url = reply.url.join(link)
            is_web(url)  # a host's name is decoded only when it is read
            return url
        except (httpx.InvalidURL, ValueError):
            pass
        raise DataError(f"{reply.label} points to an address that is not valid")

    async def _patiently(self, method: str, url: "URL", has_body: bool) -> Reply:
        reply = await self._send(method, url, has_body)
        for _ in range(MAX_WAITS):
            if method != "GET" or reply.head.status_code not in (429, 503) or (seconds := reply.retry_after()) is None:
                break
            if seconds > MAX_WAIT_SECONDS:
                raise self._refusal(reply, f", and a wait of {seconds:,.0f} seconds (the limit is {MAX_WAIT_SECONDS})")
            self.context.log.info(f"{reply.label} is busy; waiting {seconds:.0f} seconds, as it asks")
            await sleep(seconds)
            reply = await self._send(method, url, has_body)
        return reply

    async def _send(self, method: str, url: "URL", has_body: bool) -> Reply:
        import httpx

        url, body = destination(url, self.context), self.ask.body if has_body else None
        headers = DEFAULT_HEADERS | ({"content-type": body.mime_type} if body else {})
        self._has_left = self._has_left or not self.ask.is_home(url)
        if not self._has_left:
            headers |= self.ask.headers
        elif body or method not in ("GET", "HEAD"):
            raise DataError(
                f"the {method} is pointed to another server, {public_url(str(url))}; it is sent only to 'url'"
            )
        else:
            url = self._without_credentials(url)
        request = httpx.Request(
            method, url, headers=httpx.Headers(headers, "utf-8"), content=body.data if body else None
        )
        try:
            async with asyncio.timeout(self._timeout):  # httpx's own timeouts start anew with each byte
                response = await self._transport(url).handle_async_request(request)
                response.request = request
                try:
                    return Reply(url, response, await body_of(response))
                finally:
                    await response.aclose()
        except TimeoutError:
            problem = f"it timed out, with no whole reply in {self._timeout:g} seconds; 'timeout' allows more"
        except httpx.ConnectError as error:
            problem = f"cannot connect: {error}"
        except (httpx.HTTPError, OSError, ValueError) as error:
            problem = str(error) or "the connection was lost"
        raise DataError(f"{method} {public_url(str(url))} failed: {self._quoted(problem)}")

    def _without_credentials(self, url: "URL") -> "URL":
        """A server may have copied them into its link."""

        def is_private(pair: Pair) -> bool:
            return pair in self.ask.params or self.context.mask(pair[1]) != pair[1]

        if names := [pair[0] for pair in query_of(url) if is_private(pair)]:
            self.context.log.warning(f"{public_url(str(url))} is another server, so it is not sent: {', '.join(names)}")
            return with_query(url, drop=is_private)
        return url

    def _transport(self, url: "URL") -> "AsyncHTTPTransport":
        from urllib.request import getproxies, proxy_bypass

        import httpx

        proxy = None if proxy_bypass(url.netloc.decode()) else getproxies().get(url.scheme)
        if proxy not in self._transports:
            self._transports[proxy] = httpx.AsyncHTTPTransport(verify=ssl_context(), proxy=proxy)
        return self._transports[proxy]

    def _refusal(self, reply: Reply, more: str = "") -> DataError:
        start = self._quoted(reply.body[:20_000].decode(errors="replace"))
        return DataError(f"{reply.label} answered with status {reply.head.status_code}{more}{start and ': '}{start}")

    def _quoted(self, text: str) -> str:
        """It is masked before it is cut, or half a secret would show."""
        text = " ".join(self.ask.masked(self.context.mask(text)).split())
        return text if len(text) <= 300 else f"{text[:300]}…"


@cache
def ssl_context() -> "SSLContext":
    import httpx

    return httpx.create_ssl_context()
