"""Runs, past and present, and their results."""

from asyncio import wrap_future
from contextlib import suppress
from io import BytesIO
from pathlib import Path as File
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Path, Query, Response
from fastapi.responses import HTMLResponse
from starlette.concurrency import run_in_threadpool

from pipecfg.errors import DataError
from pipecfg.server.errors import ApiError
from pipecfg.server.responses import file_response, json_response
from pipecfg.server.routes.dependencies import ServiceDep, Wait, respond_to_run
from pipecfg.server.settings import MAX_PAGE_ROWS, PAGE_ROWS
from pipecfg.server.tasks import CALLED, CONTENT_FILE, POSTED, TABLE_FILE, VALUE_FILE
from pipecfg.views.report.page import render_page

router = APIRouter(prefix="/runs", tags=["runs"])

Id = Annotated[int, Path(ge=1, lt=2**53)]


@router.get("")
def list_runs(
    service: ServiceDep,
    pipeline: str | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 20,
    before: Annotated[int | None, Query(ge=1, lt=2**53)] = None,
) -> list[dict[str, Any]]:
    """Newest first. For the next page, `before` is the last id of this one."""
    files = {each.name: each.path.name for each in service.pipelines()} if pipeline else {}
    file = (files | {POSTED: POSTED, CALLED: CALLED}).get(pipeline, f"{pipeline}.yaml") if pipeline else None
    return [run | {"pipeline": File(run["file"]).stem} for run in service.runs(file, limit, before)]


@router.get("/{id}")
def read_run(service: ServiceDep, id: Id) -> Response:
    """Its record in history, with its `result` as long as that is kept. While it runs, it has `progress`."""
    run = service.run(id)
    if run["status"] in ("queued", "running"):
        started = (step for step in run["steps"] if step["start"] is not None)
        run["progress"] = [{key: step[key] for key in ("job", "step", "line", "status")} for step in started]
    result: dict[str, Any] = {"result": "null"}
    if run["status"] == "succeeded":
        with suppress(ApiError, FileNotFoundError):  # it is no longer kept
            result = _result_fields(service.results.metadata(id), service.results.path(id), 0, PAGE_ROWS)
    return json_response(run | result | {"pipeline": File(run["file"]).stem}, raw={"result"})


@router.get("/{id}/result")
def read_result(
    service: ServiceDep,
    id: Id,
    offset: Annotated[int, Query(ge=0, lt=2**31)] = 0,
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE_ROWS)] = PAGE_ROWS,
    format: Literal["csv", "parquet"] | None = None,
) -> Response:
    """A page of a table, or with `format` all that is kept of it; a file; or any other value."""
    if (status := service.run(id)["status"]) != "succeeded":
        raise ApiError(409, f"run {id} has no result: its status is {status}")
    metadata, folder = service.results.metadata(id), service.results.path(id)
    if format and "columns" in metadata:
        return _download(id, metadata, folder / TABLE_FILE, format)
    if format:
        raise ApiError(422, f"the result is not a table, so it cannot be {format}: leave 'format' out")
    if "file" in metadata:
        return file_response(id, (folder / CONTENT_FILE).read_bytes(), **metadata["file"])
    return json_response(_result_fields(metadata, folder, offset, limit), raw={"result"})


@router.get("/{id}/report", response_class=HTMLResponse)
def read_report(service: ServiceDep, id: Id) -> Response:
    """One page, with no script."""
    return HTMLResponse(render_page(service.run(id)))


@router.post("/{id}/cancel")
async def cancel_run(service: ServiceDep, id: Id) -> Response:
    """Answers once the run has ended."""
    if run := await run_in_threadpool(service.cancel, id):
        return json_response({"id": id, "status": (await wrap_future(run.done))["status"]})
    status = (await run_in_threadpool(service.run, id))["status"]
    raise ApiError(409, f"run {id} is not under way in this server: its status is {status}")


@router.post("/{id}/restart")
async def restart_run(service: ServiceDep, id: Id, wait: Wait = True) -> Response:
    """Start an interrupted run again from its beginning, with its input, as a new run."""
    return await respond_to_run(await run_in_threadpool(service.restart, id), wait)


def _result_fields(metadata: dict[str, Any], folder: File, offset: int, limit: int) -> dict[str, Any]:
    """Return the response's fields for a stored result. Their `result` is JSON text."""
    if "columns" not in metadata:
        return {"result": (folder / VALUE_FILE).read_text("utf-8"), "rows": None, "truncated": False, "columns": None}
    import polars as pl

    from pipecfg.server.result_files import json_page

    with (folder / TABLE_FILE).open("rb") as file:
        text, count = json_page(pl.scan_parquet(file).slice(offset, limit).collect())
    truncated = metadata["rows"] is None or offset + count < metadata["rows"]
    return metadata | {"result": text, "offset": offset, "truncated": truncated}


def _download(id: int, metadata: dict[str, Any], table: File, format: str) -> Response:
    import polars as pl

    from pipecfg.io.formats.csv.writer import sink
    from pipecfg.io.write_options import WriteOptions

    name = (
        f"run-{id}.{format}"
        if metadata["kept"] == metadata["rows"]
        else f"run-{id}-first-{metadata['kept']}-rows.{format}"
    )
    if format == "parquet":
        return file_response(id, table.read_bytes(), name, "application/vnd.apache.parquet")
    try:
        sink(pl.scan_parquet(table.read_bytes()), text := BytesIO(), WriteOptions()).collect()
    except DataError as error:
        raise ApiError(422, str(error)) from None
    return file_response(id, text.getvalue(), name, "text/csv")
