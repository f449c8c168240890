"""The workbench's page and files. They hold no data, so they need no token."""

from fastapi import APIRouter, Request, Response
from fastapi.staticfiles import StaticFiles

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def router() -> APIRouter:
    routes = APIRouter(include_in_schema=False)
    own = StaticFiles(packages=[(__name__, "static")])
    ace = StaticFiles(packages=[("django_ace", "static/django_ace/ace")])  # found, and never imported

    @routes.get("/")
    async def page(request: Request) -> Response:
        return await _file(own, "index.html", request)

    @routes.get("/static/{path:path}")
    async def own_file(path: str, request: Request) -> Response:
        return await _file(own, path, request)

    @routes.get("/ace/{path:path}")
    async def editor_file(path: str, request: Request) -> Response:
        return await _file(ace, path, request)

    return routes


async def _file(files: StaticFiles, path: str, request: Request) -> Response:
    response = await files.get_response(path, request.scope)
    response.headers.update(_HEADERS)
    return response
