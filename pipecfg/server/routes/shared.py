"""What several routes take, and how OpenAPI is told of a body that a route reads itself."""

from asyncio import wrap_future
from typing import Annotated, Any

from fastapi import Depends, Query, Request, Response

from pipecfg.server import answers
from pipecfg.server.catalogue import Catalogue
from pipecfg.server.service import Run, Service


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _catalogue(request: Request) -> Catalogue:
    catalogue: Catalogue = request.app.state.catalogue
    return catalogue


Cataloguing = Annotated[Catalogue, Depends(_catalogue)]
Serving = Annotated[Service, Depends(_service)]
Wait = Annotated[bool, Query(description="With false, the answer is 202 and the run's id, at once.")]
TEXT = {"type": "string"}
BINARY = {"type": "string", "format": "binary"}


def takes(schemas: dict[str, Any], *, required: bool = True) -> dict[str, Any]:
    """By media type."""
    return {
        "requestBody": {"required": required, "content": {kind: {"schema": each} for kind, each in schemas.items()}}
    }


async def outcome(run: Run, wait: bool) -> Response:
    if not wait:
        return answers.as_json({"id": run.id, "status": "queued"}, 202, headers={"Location": f"/api/runs/{run.id}"})
    return answers.of_run(run.id, await wrap_future(run.done))
