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
from pipecfg.server.answers import as_file, as_json
from pipecfg.server.problems import Problem
from pipecfg.server.routes.shared import Serving
from pipecfg.server.settings import MAX_PAGE, PAGE
from pipecfg.server.tasks import CALLED, FILE, POSTED, TABLE, VALUE
from pipecfg.views.report.page import render_page as report_page

router = APIRouter(prefix="/runs", tags=["runs"])

Id = Annotated[int, Path(ge=1, lt=2**53)]


@router.get("")
def list_runs(
    service: Serving,
    pipeline: str | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 20,
    before: Annotated[int | None, Query(ge=1, lt=2**53)] = None,
) -> list[dict[str, Any]]:
    """Newest first. For the next page, `before` is the last id of this one."""
    files = {each.name: each.path.name for each in service.pipelines()} if pipeline else {}
    file = (files | {POSTED: POSTED, CALLED: CALLED}).get(pipeline, f"{pipeline}.yaml") if pipeline else None
    return [run | {"pipeline": File(run["file"]).stem} for run in service.runs(file, limit, before)]


@router.get("/{id}")
def read_run(service: Serving, id: Id) -> Response:
    """Its record in history, with its `result` as long as that is kept. While it runs, it has `progress`."""
    run = service.run(id)
    if run["status"] in ("queued", "running"):
        started = (step for step in run["steps"] if step["start"] is not None)
        run["progress"] = [{key: step[key] for key in ("job", "step", "line", "status")} for step in started]
    result: dict[str, Any] = {"result": "null"}
    if run["status"] == "succeeded":
        with suppress(Problem, FileNotFoundError):  # it is no longer kept
            result = _shown(service.results.about(id), service.results.place(id), 0, PAGE)
    return as_json(run | result | {"pipeline": File(run["file"]).stem}, raw={"result"})


@router.get("/{id}/result")
def read_result(
    service: Serving,
    id: Id,
    offset: Annotated[int, Query(ge=0, lt=2**31)] = 0,
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = PAGE,
    format: Literal["csv", "parquet"] | None = None,
) -> Response:
    """A page of a table, or with `format` all that is kept of it; a file; or any other value."""
    if (status := service.run(id)["status"]) != "succeeded":
        raise Problem(409, f"run {id} has no result: its status is {status}")
    about, place = service.results.about(id), service.results.place(id)
    if format and "columns" in about:
        return _download(id, about, place / TABLE, format)
    if format:
        raise Problem(422, f"the result is not a table, so it cannot be {format}: leave 'format' out")
    if "file" in about:
        return as_file(id, (place / FILE).read_bytes(), **about["file"])
    return as_json(_shown(about, place, offset, limit), raw={"result"})


@router.get("/{id}/report", response_class=HTMLResponse)
def read_report(service: Serving, id: Id) -> Response:
    """One page, with no script."""
    return HTMLResponse(report_page(service.run(id)))


@router.post("/{id}/cancel")
async def cancel_run(service: Serving, id: Id) -> Response:
    """Answers once the run has ended."""
    if run := await run_in_threadpool(service.cancel, id):
        return as_json({"id": id, "status": (await wrap_future(run.done))["status"]})
    status = (await run_in_threadpool(service.run, id))["status"]
    raise Problem(409, f"run {id} is not under way in this server: its status is {status}")


def _shown(about: dict[str, Any], place: File, offset: int, limit: int) -> dict[str, Any]:
    """`result` is JSON text."""
    if "columns" not in about:
        return {"result": (place / VALUE).read_text("utf-8"), "rows": None, "truncated": False, "columns": None}
    import polars as pl

    from pipecfg.server.packing import page

    with (place / TABLE).open("rb") as file:
        text, count = page(pl.scan_parquet(file).slice(offset, limit).collect())
    truncated = about["rows"] is None or offset + count < about["rows"]
    return about | {"result": text, "offset": offset, "truncated": truncated}


def _download(id: int, about: dict[str, Any], table: File, format: str) -> Response:
    import polars as pl

    from pipecfg.io.atomic.options import WriteOptions
    from pipecfg.io.formats.csv.writing import sink

    name = f"run-{id}.{format}" if about["kept"] == about["rows"] else f"run-{id}-first-{about['kept']}-rows.{format}"
    if format == "parquet":
        return as_file(id, table.read_bytes(), name, "application/vnd.apache.parquet")
    try:
        sink(pl.scan_parquet(table.read_bytes()), text := BytesIO(), WriteOptions()).collect()
    except DataError as error:
        raise Problem(422, str(error)) from None
    return as_file(id, text.getvalue(), name, "text/csv")
