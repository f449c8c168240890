"""The folder's data files: listing, reading and uploading."""

from asyncio import wrap_future
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from starlette.concurrency import run_in_threadpool

from pipecfg.server.responses import data_response, json_response, rows_response
from pipecfg.server.routes.dependencies import BINARY, AsRows, ServiceDep, request_body
from pipecfg.server.settings import MAX_LISTED_FILES

router = APIRouter(prefix="/files", tags=["files"])


@router.get("")
def list_files(service: ServiceDep) -> dict[str, Any]:
    """All but code, configs and hidden files."""
    paths = list(islice(service.files.walk(service.files.root), MAX_LISTED_FILES + 1))
    files = []
    for path in paths[:MAX_LISTED_FILES]:
        with suppress(FileNotFoundError):  # a run has just removed it
            stat, name = path.stat(), path.relative_to(service.files.root).as_posix()
            files.append({"path": name, "size": stat.st_size, "modified": datetime.fromtimestamp(stat.st_mtime, UTC)})
    return {"files": files, "truncated": len(paths) > MAX_LISTED_FILES}


@router.get("/{path:path}")
async def read_file(service: ServiceDep, path: str, rows: AsRows = False, sheet: str | None = None) -> Response:
    """The file; or its first rows, with a first pipeline for it as `starter`."""
    file = await run_in_threadpool(service.files.find, path)
    return rows_response(await wrap_future(service.sample(path, sheet))) if rows else data_response(file)


@router.put("/{path:path}", openapi_extra=request_body({"application/octet-stream": BINARY}))
async def upload_file(
    service: ServiceDep,
    request: Request,
    path: str,
    replace: Annotated[bool, Query(description="Whether a file that exists may be replaced.")] = False,
) -> Response:
    """Store the body as a data file."""
    is_new = await service.files.store(path, request.stream(), replace=replace)
    return json_response({"path": path}, 201 if is_new else 200)
