"""The HTTP API. This module has what several of its routes share."""

from asyncio import wrap_future
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends, Query, Request, Response

from pipecfg.server import http
from pipecfg.server.service import Catalogue, Service, SubmittedRun


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _catalogue(request: Request) -> Catalogue:
    catalogue: Catalogue = request.app.state.catalogue
    return catalogue


CatalogueDep = Annotated[Catalogue, Depends(_catalogue)]
ServiceDep = Annotated[Service, Depends(_service)]
Wait = Annotated[bool, Query(description="With false, the answer is 202 and the run's id, at once.")]
TEXT = {"type": "string"}
BINARY = {"type": "string", "format": "binary"}


@dataclass
class FileView:
    """What a request wants of a data file, if not its bytes."""

    rows: Annotated[bool, Query(description="With true, the answer is the first rows, as `read` gives them.")] = False
    parts: Annotated[bool, Query(description="With true, the answer lists its sheets or tables.")] = False
    sheet: str | None = None
    table: str | None = None

    async def respond(self, service: Service, file: Path, name: str, folder: Path | None = None) -> Response:
        if not (self.rows or self.parts):
            return http.data_response(file)
        part = {"sheet": self.sheet, "table": self.table}
        reply = service.open_file("sample" if self.rows else "parts", name, part, folder)
        return http.rows_response(await wrap_future(reply))


FileViewDep = Annotated[FileView, Depends()]


def request_body(schemas: dict[str, Any], *, required: bool = True) -> dict[str, Any]:
    """Return the OpenAPI description of a body that a route reads itself, from a schema for each media type."""
    return {
        "requestBody": {"required": required, "content": {kind: {"schema": schema} for kind, schema in schemas.items()}}
    }


async def respond_to_run(run: SubmittedRun, wait: bool) -> Response:
    """Wait for the run and return its response, or return 202 at once if `wait` is false."""
    if not wait:
        return http.json_response({"id": run.id, "status": "queued"}, 202, headers={"Location": f"/api/runs/{run.id}"})
    return http.run_response(run.id, await wrap_future(run.done))
