"""The routes for an editor: check, graph, preview, trace and diff, and the folder's data files."""

from asyncio import wrap_future
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool
from toolz import concat, unique

from pipecfg.server.api import BINARY, FileViewDep, ServiceDep, request_body
from pipecfg.server.http import inspection_error_response, json_response, read_model, rows_response
from pipecfg.server.pool import Reply
from pipecfg.server.service import Service
from pipecfg.server.settings import MAX_LISTED_FILES, POSTED, Inspection
from pipecfg.spec.document import MAX_BYTES

router = APIRouter(tags=["editing"])


class DraftBody(BaseModel, extra="forbid", title="Draft"):
    text: str = Field(max_length=MAX_BYTES, examples=["pipeline:\n  - use: 1\n"])
    name: str | None = None


class TrialBody(DraftBody):
    input: Any = None
    environment: dict[str, Any] = {}


class TraceBody(TrialBody, title="Trace"):
    where: str | None = Field(None, max_length=10_000)


class DiffBody(TrialBody, title="Diff"):
    key: list[str] = []


class PreviewBody(TrialBody, title="Place"):
    line: int = Field(0, ge=1, le=MAX_BYTES, examples=[2])
    step: int | None = Field(None, ge=0, le=MAX_BYTES)


@router.post("/check", openapi_extra=request_body({"application/json": DraftBody.model_json_schema()}))
async def check(service: ServiceDep, request: Request) -> Response:
    """Its faults, where its columns go unchecked, and the columns before and after each step."""
    reply = await _inspect(service, "check", await read_model(request, DraftBody))
    unchecked = {"file": POSTED, "line": None, "message": f"it cannot be checked: {reply.get('error')}", "text": ""}
    faults = reply.get("faults", [unchecked])
    lists = {key: reply.get(key, []) for key in ("unchecked", "steps", "inputs")}
    return json_response({"faults": faults, **lists, "results": reply.get("results", {})})


@router.post("/graph", openapi_extra=request_body({"application/json": DraftBody.model_json_schema()}))
async def graph(service: ServiceDep, request: Request) -> Response:
    """Its picture as SVG, with `data-step` and `data-line` on each step."""
    reply = await _inspect(service, "graph", await read_model(request, DraftBody))
    return json_response({"svg": reply["svg"]}) if reply["status"] == "succeeded" else inspection_error_response(reply)


@router.post("/preview", openapi_extra=request_body({"application/json": PreviewBody.model_json_schema()}))
async def preview(service: ServiceDep, request: Request) -> Response:
    """The first rows after a `step`, or that at a `line`. As in a test, no standard step writes or sends anything."""
    return rows_response(await _inspect(service, "preview", await read_model(request, PreviewBody)))


@router.post("/trace", openapi_extra=request_body({"application/json": TraceBody.model_json_schema()}))
async def trace(service: ServiceDep, request: Request) -> Response:
    """The rows after each step, and how many of them meet `where`. Only your own functions have effects."""
    return rows_response(await _inspect(service, "trace", await read_model(request, TraceBody)))


@router.post("/diff", openapi_extra=request_body({"application/json": DiffBody.model_json_schema()}))
async def diff(service: ServiceDep, request: Request) -> Response:
    """What a run would change in each target, with rows that it holds. Only your own functions have effects."""
    return rows_response(await _inspect(service, "diff", await read_model(request, DiffBody)))


async def _inspect(service: Service, action: Inspection, body: DraftBody) -> Reply:
    return await wrap_future(await run_in_threadpool(service.inspect, action, **dict(body)))


files_router = APIRouter(prefix="/files", tags=["files"])


@files_router.get("")
def list_files(service: ServiceDep, within: Annotated[list[str] | None, Query()] = None) -> dict[str, Any]:
    """All but code, configs and hidden files. Each `within` is a file, a folder or a glob to keep to."""
    found = unique(concat(map(service.files.matching, within))) if within else service.files.walk(service.files.root)
    paths = list(islice(found, MAX_LISTED_FILES + 1))
    files = []
    for path in paths[:MAX_LISTED_FILES]:
        with suppress(FileNotFoundError):  # a run has just removed it
            stat, name = path.stat(), path.relative_to(service.files.root).as_posix()
            files.append({"path": name, "size": stat.st_size, "modified": datetime.fromtimestamp(stat.st_mtime, UTC)})
    return {"files": files, "truncated": len(paths) > MAX_LISTED_FILES}


@files_router.get("/{path:path}")
async def read_file(service: ServiceDep, path: str, view: FileViewDep) -> Response:
    """The file; its sheets or tables; or its first rows, with a first pipeline for it as `starter`."""
    return await view.respond(service, await run_in_threadpool(service.files.find, path), path)


@files_router.put("/{path:path}", openapi_extra=request_body({"application/octet-stream": BINARY}))
async def upload_file(
    service: ServiceDep,
    request: Request,
    path: str,
    replace: Annotated[bool, Query(description="Whether a file that exists may be replaced.")] = False,
) -> Response:
    """Store the body as a data file."""
    is_new = await service.files.store(path, request.stream(), replace=replace)
    return json_response({"path": path}, 201 if is_new else 200)
