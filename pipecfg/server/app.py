"""The application: routes, errors and the guard around them."""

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
from pipecfg.server.answers import refusal
from pipecfg.server.bodies import invalid
from pipecfg.server.catalogue import Catalogue
from pipecfg.server.guard import Guard
from pipecfg.server.problems import Problem
from pipecfg.server.routes import editing, pipelines, posting, runs, strategies
from pipecfg.server.service import Service
from pipecfg.state.history.database import HistoryError


class Refusal(BaseModel):
    error: str
    faults: list[Fault]


def create_app(service: Service) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_app: FastAPI) -> AsyncIterator[None]:
        with triggers.running(service):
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
    for subject in (pipelines, posting, strategies, runs, editing):
        api.include_router(subject.router)
    for router in (api, triggers.router(service), workbench.router()):
        app.include_router(router)
    for kind in (HTTPException, RequestValidationError, FormParserError, ClientDisconnect, HistoryError, OSError):
        app.add_exception_handler(kind, _turn_down)
    app.add_middleware(Guard, settings=service.settings)
    _declare_token(app)
    return app


async def _turn_down(_request: Request, error: Exception) -> Response:
    match error:
        case HTTPException():
            return refusal(error)
        case RequestValidationError() if error.errors()[0]["loc"] == ("path", "id"):
            return refusal(Problem(404, "there is no such run"))
        case RequestValidationError():
            return refusal(invalid(error.errors()))
        case FormParserError() | ClientDisconnect():
            return refusal(Problem(400, "the body is malformed or cut short"))
        case FileNotFoundError():
            return refusal(Problem(404, "it is no longer there"))
    return refusal(Problem(503, f"the server cannot use its files: {getattr(error, 'strerror', error)}"))


def _declare_token(app: FastAPI) -> None:
    plain = app.openapi
    schemes = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "apitoken": {"type": "apiKey", "in": "header", "name": "apitoken"},
    }

    def openapi() -> dict[str, Any]:
        document = plain()
        document["components"]["securitySchemes"] = schemes
        return document | {"security": [{name: []} for name in schemes]}

    app.openapi = openapi  # type: ignore[method-assign]
