"""The routes for an editor: check, graph and preview. None of them is a run, or is kept in history."""

from asyncio import wrap_future
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool

from pipecfg.server import bodies
from pipecfg.server.pool import Reply
from pipecfg.server.responses import inspection_error_response, json_response, rows_response
from pipecfg.server.routes.dependencies import ServiceDep, request_body
from pipecfg.server.service import Service
from pipecfg.server.tasks import POSTED
from pipecfg.spec.document import MAX_BYTES

router = APIRouter(tags=["editing"])


class DraftBody(BaseModel, extra="forbid", title="Draft"):
    text: str = Field(max_length=MAX_BYTES, examples=["pipeline:\n  - use: 1\n"])
    name: str | None = None


class PreviewBody(DraftBody, title="Place"):
    line: int = Field(0, ge=1, le=MAX_BYTES, examples=[2])
    step: int | None = Field(None, ge=0, le=MAX_BYTES)
    input: Any = None
    environment: dict[str, Any] = {}


@router.post("/check", openapi_extra=request_body({"application/json": DraftBody.model_json_schema()}))
async def check(service: ServiceDep, request: Request) -> Response:
    """Its faults, where its columns go unchecked, and the columns before and after each step."""
    reply = await _inspect(service, "check", await bodies.read_model(request, DraftBody))
    unchecked = {"file": POSTED, "line": None, "message": f"it cannot be checked: {reply.get('error')}", "text": ""}
    faults = reply.get("faults", [unchecked])
    lists = {key: reply.get(key, []) for key in ("unchecked", "steps")}
    return json_response({"faults": faults, **lists, "results": reply.get("results", {})})


@router.post("/graph", openapi_extra=request_body({"application/json": DraftBody.model_json_schema()}))
async def graph(service: ServiceDep, request: Request) -> Response:
    """Its picture as SVG, with `data-step` and `data-line` on each step."""
    reply = await _inspect(service, "graph", await bodies.read_model(request, DraftBody))
    return json_response({"svg": reply["svg"]}) if reply["status"] == "succeeded" else inspection_error_response(reply)


@router.post("/preview", openapi_extra=request_body({"application/json": PreviewBody.model_json_schema()}))
async def preview(service: ServiceDep, request: Request) -> Response:
    """The first rows after a `step`, or that at a `line`. As in a test, no standard step writes or sends anything."""
    return rows_response(await _inspect(service, "preview", await bodies.read_model(request, PreviewBody)))


async def _inspect(service: Service, action: Literal["check", "graph", "preview"], body: DraftBody) -> Reply:
    return await wrap_future(await run_in_threadpool(service.inspect, action, **dict(body)))
