"""Runs, past and present, and their results."""

from asyncio import wrap_future
from contextlib import suppress
from pathlib import Path as File
from tempfile import TemporaryDirectory
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Path, Query, Response
from fastapi.responses import HTMLResponse
from starlette.concurrency import run_in_threadpool

from pipecfg.context import PipelineContext
from pipecfg.errors import ConfigError, StepError
from pipecfg.server.api import FileViewDep, ServiceDep, Wait, respond_to_run
from pipecfg.server.errors import ApiError
from pipecfg.server.http import file_response, json_response
from pipecfg.server.service import Service
from pipecfg.server.settings import (
    CALLED,
    CONTENT_FILE,
    MAX_PAGE_ROWS,
    PAGE_ROWS,
    POSTED,
    TABLE_FILE,
    VALUE_FILE,
    bad_rows_file,
    output_folder,
)
from pipecfg.state.history.runs import Status
from pipecfg.views.report import render_page

router = APIRouter(prefix="/runs", tags=["runs"])

Id = Annotated[int, Path(ge=1, lt=2**53)]
Number = Annotated[int, Path(ge=0, lt=2**31)]
Offset = Annotated[int, Query(ge=0, lt=2**31)]
Limit = Annotated[int, Query(ge=1, le=MAX_PAGE_ROWS)]
Format = Literal["csv", "xlsx", "parquet"]

_MIME_TYPES = {
    "csv": "text/csv",
    "xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
    "parquet": "application/vnd.apache.parquet",
}


@router.get("")
def list_runs(
    service: ServiceDep,
    pipeline: str | None = None,
    status: Status | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 20,
    before: Annotated[int | None, Query(ge=1, lt=2**53)] = None,
) -> list[dict[str, Any]]:
    """Newest first. For the next page, `before` is the last id of this one."""
    names = service.configs.names()
    files = {name: file for file, name in names.items()}
    file = (files | {POSTED: POSTED, CALLED: CALLED}).get(pipeline, f"{pipeline}.yaml") if pipeline else None
    return [_named(run, names) for run in service.runs(file, limit, before, status)]


@router.get("/{id}")
def read_run(service: ServiceDep, id: Id, result: bool = True) -> Response:
    """Its record in history, with its `result` and what else is kept of it. While it runs, it has `progress`."""
    run = service.run(id)
    if run["status"] in ("queued", "running"):
        started = (step for step in run["steps"] if step["start"] is not None)
        run["progress"] = [{key: step[key] for key in ("job", "step", "line", "status")} for step in started]
    fields: dict[str, Any] = {"result": "null"}
    if result and run["status"] == "succeeded":
        with suppress(ApiError, FileNotFoundError):  # it is no longer kept
            fields = _result_fields(service.results.metadata(id), service.results.path(id), 0, PAGE_ROWS)
    fields |= service.results.artifacts(id) | {"can_restart": service.can_restart(id)}
    return json_response(_named(run, service.configs.names()) | fields, raw={"result"})


def _named(run: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    return run | {"pipeline": names.get(run["file"], File(run["file"]).stem)}


@router.get("/{id}/result")
def read_result(
    service: ServiceDep, id: Id, offset: Offset = 0, limit: Limit = PAGE_ROWS, format: Format | None = None
) -> Response:
    """A page of a table, or with `format` all that is kept of it; a file; or any other value."""
    if (status := service.run(id)["status"]) != "succeeded":
        raise ApiError(409, f"run {id} has no result: its status is {status}")
    metadata, folder = service.results.metadata(id), service.results.path(id)
    if format and "columns" in metadata:
        return _download(id, f"run-{id}", metadata, folder / TABLE_FILE, format)
    if format:
        raise ApiError(422, f"the result is not a table, so it cannot be {format}: leave 'format' out")
    if "file" in metadata:
        return file_response(id, (folder / CONTENT_FILE).read_bytes(), **metadata["file"])
    return json_response(_result_fields(metadata, folder, offset, limit), raw={"result"})


@router.get("/{id}/bad-rows/{number}")
def read_bad_rows(
    service: ServiceDep,
    id: Id,
    number: Number,
    offset: Offset = 0,
    limit: Limit = PAGE_ROWS,
    format: Format | None = None,
) -> Response:
    """A page of one of its `bad_rows`, counted from 0, or with `format` all that is kept of them."""
    metadata, table = _artifact(service, id, "bad_rows", number), service.results.path(id) / bad_rows_file(number)
    if format:
        return _download(id, f"run-{id}-bad-rows-{number + 1}", metadata, table, format)
    return json_response(_page_fields(metadata, table, offset, limit), raw={"result"})


@router.get("/{id}/outputs/{number}")
async def read_output(service: ServiceDep, id: Id, number: Number, view: FileViewDep) -> Response:
    """One of its `outputs`, as this run left it."""
    name = (await run_in_threadpool(_artifact, service, id, "outputs", number))["name"]
    folder = service.results.path(id) / output_folder(number)
    return await view.respond(service, folder / name, name, folder)


def _artifact(service: Service, id: int, kind: str, number: int) -> dict[str, Any]:
    found: list[dict[str, Any]] = service.results.artifacts(id)[kind]
    if number >= len(found) or not found[number]["kept"]:
        raise ApiError(404, f"that is not kept of run {id}")
    return found[number]


@router.get("/{id}/outdated")
def read_change(service: ServiceDep, id: Id) -> dict[str, str | None]:
    """Which of its input files has changed since, if any has."""
    run = service.run(id)
    pipeline = next((known for known in service.pipelines() if known.path.name == run["file"]), None)
    return {"outdated": service.outputs.change_since(run, pipeline)}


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


outputs_router = APIRouter(tags=["runs"])


@outputs_router.get("/outputs")
def list_outputs(service: ServiceDep) -> list[dict[str, Any]]:
    """What the pipelines have written. `outdated` is the reason that an output is out of date, or null."""
    return service.outputs.describe(service.pipelines())


def _result_fields(metadata: dict[str, Any], folder: File, offset: int, limit: int) -> dict[str, Any]:
    """Return the response's fields for a stored result. Their `result` is JSON text."""
    if "columns" not in metadata:
        return {"result": (folder / VALUE_FILE).read_text("utf-8"), "rows": None, "truncated": False, "columns": None}
    return _page_fields(metadata, folder / TABLE_FILE, offset, limit)


def _page_fields(metadata: dict[str, Any], table: File, offset: int, limit: int) -> dict[str, Any]:
    import polars as pl

    from pipecfg.server.artifacts import json_page

    with table.open("rb") as file:
        text, count = json_page(pl.scan_parquet(file).slice(offset, limit).collect())
    truncated = metadata["rows"] is None or offset + count < metadata["rows"]
    return metadata | {"names": list(metadata["columns"]), "result": text, "offset": offset, "truncated": truncated}


def _download(id: int, stem: str, metadata: dict[str, Any], table: File, format: Format) -> Response:
    """Return the table as `write` would write it."""
    import polars as pl

    name = (
        f"{stem}.{format}" if metadata["kept"] == metadata["rows"] else f"{stem}-first-{metadata['kept']}-rows.{format}"
    )
    data = table.read_bytes()
    if format != "parquet":
        with TemporaryDirectory() as scratch, PipelineContext({"pipeline": [{"write": f"{scratch}/{name}"}]}) as pc:
            try:
                pc.execute(pl.read_parquet(data))
            except (ConfigError, StepError) as error:
                reason = error.reason if isinstance(error, StepError) else error.faults[0].message
                raise ApiError(422, reason.replace(f"{scratch}/", "")) from None
            data = File(scratch, name).read_bytes()
    return file_response(id, data, name, _MIME_TYPES[format])
