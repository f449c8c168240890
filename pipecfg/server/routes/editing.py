"""What an editor asks about a text. None of it is a run, or is kept in history."""

from asyncio import wrap_future
from typing import Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool
from toolz import dissoc

from pipecfg.server import bodies
from pipecfg.server.answers import as_json, failure
from pipecfg.server.pool import Reply
from pipecfg.server.routes.shared import Serving, takes
from pipecfg.server.service import Service
from pipecfg.server.tasks import POSTED
from pipecfg.spec.document import MAX_BYTES

router = APIRouter(tags=["editing"])


class Draft(BaseModel, extra="forbid"):
    text: str = Field(max_length=MAX_BYTES, examples=["pipeline:\n  - use: 1\n"])
    name: str | None = None


class Place(Draft):
    line: int = Field(ge=1, le=MAX_BYTES, examples=[2])


@router.post("/check", openapi_extra=takes({"application/json": Draft.model_json_schema()}))
async def check(service: Serving, request: Request) -> Response:
    """Its faults, and the columns before and after each step."""
    reply = await _ask(service, "check", await bodies.read_model(request, Draft))
    unchecked = {"file": POSTED, "line": None, "message": f"it cannot be checked: {reply.get('error')}", "text": ""}
    faults = reply.get("faults", [unchecked])
    return as_json({"faults": faults, "steps": reply.get("steps", []), "results": reply.get("results", {})})


@router.post("/graph", openapi_extra=takes({"application/json": Draft.model_json_schema()}))
async def graph(service: Serving, request: Request) -> Response:
    """Its picture as SVG, with `data-line` on each step."""
    reply = await _ask(service, "graph", await bodies.read_model(request, Draft))
    return as_json({"svg": reply["svg"]}) if reply["status"] == "succeeded" else failure(reply)


@router.post("/preview", openapi_extra=takes({"application/json": Place.model_json_schema()}))
async def preview(service: Serving, request: Request) -> Response:
    """The first rows after the step at a line. As in a test, no standard step writes or sends anything."""
    place = await bodies.read_model(request, Place)
    reply = await _ask(service, "preview", place, place.line)
    return as_json(dissoc(reply, "status"), raw={"rows", "value"}) if reply["status"] == "succeeded" else failure(reply)


async def _ask(service: Service, action: Literal["check", "graph", "preview"], draft: Draft, line: int = 0) -> Reply:
    return await wrap_future(await run_in_threadpool(service.inspect, action, draft.text, draft.name, line))
