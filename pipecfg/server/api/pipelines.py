"""The routes that list, read, save, rename, delete and run the folder's pipelines, and run a posted config."""

import json
import re
from asyncio import wrap_future
from dataclasses import asdict
from datetime import UTC, datetime
from operator import itemgetter
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Header, Request, Response
from pydantic import BaseModel
from starlette.concurrency import run_in_threadpool

from pipecfg.errors import ConfigError
from pipecfg.run.to_json import to_json
from pipecfg.security.redaction import MASK, is_credential, without_passwords
from pipecfg.server.api import BINARY, TEXT, CatalogueDep, ServiceDep, Wait, request_body, respond_to_run
from pipecfg.server.errors import ApiError
from pipecfg.server.http import (
    Uploads,
    config_text,
    json_response,
    media_type,
    read_body,
    read_model,
    read_object,
    rows_response,
)
from pipecfg.server.pipelines import Pipeline
from pipecfg.server.service import Service
from pipecfg.server.settings import POSTED, Task
from pipecfg.spec.document import MAX_BYTES, YamlMapping, parse_yaml
from pipecfg.spec.templates import placeholders
from pipecfg.spec.triggers import Trigger
from pipecfg.state.history.runs import Status
from pipecfg.views.labels import as_written

router = APIRouter(prefix="/pipelines", tags=["pipelines"])

PreconditionHeader = Annotated[str | None, Header()]


class RunBody(BaseModel, extra="forbid", title="Values"):
    input: Any = None
    environment: dict[str, Any] | None = None
    version: str | None = None
    trigger: Literal["api", "workbench"] = "api"


class RenameBody(BaseModel, extra="forbid", title="Name"):
    name: str


@router.get("")
def list_pipelines(service: ServiceDep, catalogue: CatalogueDep, check: bool = True) -> list[dict[str, Any]]:
    """Each with its faults, triggers, and last run, success and failure. Without the slow `check`, `faults` is null."""
    pipelines = service.pipelines()
    found = catalogue.faults(pipelines) if check else [None] * len(pipelines)
    return [
        {
            "name": pipeline.name,
            "version": pipeline.version,
            "description": pipeline.config.description,
            "faults": faults,
            "triggers": [_describe_trigger(trigger) for trigger in pipeline.config.triggers],
            "trusted": pipeline.trusted,
            **_last_runs(service, pipeline.path.name),
            "has_loads": any("incremental" in step.options for job in pipeline.config.jobs for step in job.steps),
        }
        for pipeline, faults in zip(pipelines, found, strict=True)
    ]


def _last_runs(service: Service, file: str) -> dict[str, Any]:
    def last(*statuses: Status | None) -> dict[str, Any] | None:
        runs = (run for status in statuses for run in service.runs(file, 1, status=status))
        return max(runs, key=itemgetter("id"), default=None)

    if (run := last(None)) and run["status"] == "succeeded":
        run |= service.history.setbacks(run["id"])
    failure = last("failed", "missed", "interrupted")
    return {"last_run": run, "last_success": last("succeeded"), "last_failure": failure}


def _describe_trigger(trigger: Trigger) -> dict[str, str]:
    if trigger.kind != "schedule":
        return {trigger.kind: trigger.value}
    due = trigger.next_after(datetime.now(UTC))
    return {"schedule": trigger.value, "timezone": trigger.timezone, "next": due.isoformat()}


@router.get("/{name}/marks")
async def read_marks(service: ServiceDep, name: str) -> Response:
    """The `sources` of its loads, each with what its `targets` have had, and which of those are behind."""
    pipeline = await run_in_threadpool(service.configs.get, name)
    reply = await wrap_future(await run_in_threadpool(service.inspect, "marks", pipeline.text, name))
    return rows_response(reply)


@router.get("/{name:path}")
def read_pipeline(service: ServiceDep, name: str) -> Response:
    """Its text, the version of that text, and the environment values that it declares."""
    return _pipeline_response(service.configs.get(name))


@router.put("/{name:path}", openapi_extra=request_body({"application/yaml": TEXT, "text/plain": TEXT}))
async def save_pipeline(
    service: ServiceDep,
    request: Request,
    name: str,
    if_match: PreconditionHeader = None,
    if_none_match: PreconditionHeader = None,
) -> Response:
    """Create or replace it, and so confine it. `If-Match: VERSION` or `If-None-Match: *` spares another's work."""
    text = config_text(await read_body(request, MAX_BYTES))
    version = _version(if_match)
    saved, is_new = await run_in_threadpool(service.configs.save, name, text, version, only_new=if_none_match == "*")
    return _pipeline_response(saved, 201 if is_new else 200)


@router.delete("/{name:path}", status_code=204)
def delete_pipeline(service: ServiceDep, name: str, if_match: PreconditionHeader = None) -> None:
    """Delete its file. With `If-Match: VERSION`, only that version."""
    _refuse_if_active(service, name)
    service.configs.delete(name, _version(if_match))


@router.post("/{name}/rename", openapi_extra=request_body({"application/json": RenameBody.model_json_schema()}))
async def rename_pipeline(service: ServiceDep, request: Request, name: str) -> Response:
    """Its past runs go with it."""
    body = await read_model(request, RenameBody)
    _refuse_if_active(service, name)
    return _pipeline_response(await run_in_threadpool(service.configs.rename, name, body.name))


def _version(if_match: str | None) -> str | None:
    return None if if_match is None else if_match.removeprefix("W/").strip('"')


def _refuse_if_active(service: Service, name: str) -> None:
    if service.is_active(name):
        raise ApiError(409, f"'{name}' has a run under way: cancel it, or wait for its end")


@router.post(
    "/{name}/run", openapi_extra=request_body({"application/json": RunBody.model_json_schema()}, required=False)
)
async def run_pipeline(service: ServiceDep, request: Request, name: str, wait: Wait = True) -> Response:
    """Runs of one pipeline take turns. With a `version`, it starts only if the file still has that text.

    `trigger` is what history names as the cause of the run.
    """
    values = await read_model(request, RunBody)
    if values.version and values.version != (await run_in_threadpool(service.configs.get, name)).version:
        raise ApiError(412, f"'{name}' has changed since it was read: read it again")
    run = await run_in_threadpool(
        service.submit,
        name,
        input=values.input,
        environment=values.environment,
        trigger=values.trigger,
        from_http=True,
        awaited=wait,
    )
    return await respond_to_run(run, wait)


def _pipeline_response(pipeline: Pipeline, status: int = 200) -> Response:
    fields = {
        "name": pipeline.name,
        "text": pipeline.text,
        "version": pipeline.version,
        "environment": to_json(
            {name: _display_value(name, value) for name, value in pipeline.config.environment.items()}
        ),
        "faults": [asdict(fault.seen_from(pipeline.path.name)) for fault in pipeline.config.faults],
        "trusted": pipeline.trusted,
    }
    return json_response(fields, status, raw={"environment"}, headers={"ETag": f'"{pipeline.version}"'})


def _display_value(name: str, value: object) -> object:
    """Return an environment value without credentials. A template is shown as written, and never evaluated."""
    if any(placeholders(value)):
        return without_passwords(as_written(value))
    if value and is_credential(name):
        return MASK
    return without_passwords(value) if isinstance(value, str) else value


posted_router = APIRouter(tags=["runs"])

_FILES = {"type": "object", "description": "Base64, by name.", "additionalProperties": TEXT}
_BODY = {
    "application/json": {
        "type": "object",
        "properties": {"pipeline": {"type": "array", "items": {}}, "files": _FILES},
        "examples": [{"pipeline": [{"read": "a.csv"}], "files": {"a.csv": "bgo3Cg=="}}],
    },
    "application/yaml": TEXT,
    "multipart/form-data": {"type": "object", "properties": {"config": TEXT, "file": BINARY}, "required": ["config"]},
}


@posted_router.post("/run", openapi_extra=request_body(_BODY))
async def run_config(service: ServiceDep, request: Request, wait: Wait = True) -> Response:
    """Run a config that is not in the folder. It reads the files that come with it by their names."""
    with Uploads(service.uploads, service.confinement) as uploads:
        if media_type(request) == "multipart/form-data":
            fields = await uploads.add_form(request, with_config=True)
            if len(fields) != 1:
                raise ApiError(422, "a form has one config, as text or as a YAML file, and any other part is a file")
            text = fields[0][1]
        elif media_type(request) == "application/json":
            text = await run_in_threadpool(_from_json, await read_object(request), uploads)
        else:
            text = config_text(await read_body(request, MAX_BYTES))
            text = await run_in_threadpool(_from_yaml, text, uploads)
        task = Task("run", POSTED, uploads.confinement, text.removeprefix("\ufeff"))
        run = await run_in_threadpool(service.start, task, "api", awaited=wait)
    return await respond_to_run(run, wait)


def _from_json(config: dict[str, Any], uploads: Uploads) -> str:
    """Save the config's files and return the rest as text.

    JSON is YAML, and this layout lets a fault quote its line.
    """
    uploads.add_base64(config.pop("files", {}))
    return config_text(json.dumps(config, indent=1).encode())


def _from_yaml(text: str, uploads: Uploads) -> str:
    """Save the config's files and return its text with the lines of `files` blank, so the others keep their numbers."""
    if not re.search(r"^files *:", text, re.MULTILINE):
        return text
    try:
        document, root, _ = parse_yaml(text, POSTED)
    except ConfigError:  # the run reports it
        return text
    if not isinstance(root, YamlMapping) or "files" not in root:
        return text
    uploads.add_base64(root["files"])
    start = root.lines["files"]
    end = min((line for line in root.lines.values() if line > start), default=len(document.lines) + 1)
    return "\n".join("" if start <= number < end else line for number, line in enumerate(document.lines, 1))
