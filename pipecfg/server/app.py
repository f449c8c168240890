"""Create the FastAPI application, with its routes, error handlers and middleware."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from python_multipart.exceptions import FormParserError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from pipecfg import __version__
from pipecfg.errors import Fault
from pipecfg.server import triggers, workbench
from pipecfg.server.bodies import validation_error
from pipecfg.server.catalogue import Catalogue
from pipecfg.server.errors import ApiError
from pipecfg.server.middleware import SecurityMiddleware
from pipecfg.server.responses import error_response
from pipecfg.server.routes import editor, files, pipelines, posted_config, runs, strategies
from pipecfg.server.service import Service
from pipecfg.state.history.database import HistoryError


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
    for module in (pipelines, files, posted_config, strategies, runs, editor):
        api.include_router(module.router)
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
