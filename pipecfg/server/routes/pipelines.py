"""The folder's pipelines: listing, reading, saving and running."""

import re
from dataclasses import asdict
from typing import Annotated, Any

from fastapi import APIRouter, Header, Request, Response
from pydantic import BaseModel
from starlette.concurrency import run_in_threadpool

from pipecfg.run.to_json import to_json
from pipecfg.security.redaction import CREDENTIAL, MASK, without_passwords
from pipecfg.server import bodies
from pipecfg.server.pipelines import Pipeline
from pipecfg.server.responses import json_response
from pipecfg.server.routes.dependencies import TEXT, CatalogueDep, ServiceDep, Wait, request_body, respond_to_run
from pipecfg.spec.document import MAX_BYTES
from pipecfg.spec.templates import placeholders
from pipecfg.views.labels import as_written

router = APIRouter(prefix="/pipelines", tags=["pipelines"])

PreconditionHeader = Annotated[str | None, Header()]


class RunBody(BaseModel, extra="forbid", title="Values"):
    input: Any = None
    environment: dict[str, Any] | None = None


@router.get("")
def list_pipelines(service: ServiceDep, catalogue: CatalogueDep) -> list[dict[str, Any]]:
    """Each with its faults, its triggers and its last run."""
    pipelines = service.pipelines()
    return [
        {
            "name": each.name,
            "description": each.config.description,
            "faults": faults,
            "triggers": [{trigger.kind: trigger.value} for trigger in each.config.triggers],
            "trusted": each.trusted,
            "last_run": next(iter(service.runs(each.path.name, 1)), None),
        }
        for each, faults in zip(pipelines, catalogue.faults(pipelines), strict=True)
    ]


@router.get("/{name}")
def read_pipeline(service: ServiceDep, name: str) -> Response:
    """Its text, the version of that text, and the environment values that it declares."""
    return _pipeline_response(service.configs.get(name))


@router.put("/{name}", openapi_extra=request_body({"application/yaml": TEXT, "text/plain": TEXT}))
async def save_pipeline(
    service: ServiceDep,
    request: Request,
    name: str,
    if_match: PreconditionHeader = None,
    if_none_match: PreconditionHeader = None,
) -> Response:
    """Create or replace it, and so confine it. `If-Match: VERSION` or `If-None-Match: *` spares another's work."""
    text = bodies.config_text(await bodies.read_body(request, MAX_BYTES))
    version = None if if_match is None else if_match.removeprefix("W/").strip('"')
    saved, is_new = await run_in_threadpool(service.configs.save, name, text, version, only_new=if_none_match == "*")
    return _pipeline_response(saved, 201 if is_new else 200)


@router.post(
    "/{name}/run", openapi_extra=request_body({"application/json": RunBody.model_json_schema()}, required=False)
)
async def run_pipeline(service: ServiceDep, request: Request, name: str, wait: Wait = True) -> Response:
    """Runs of one pipeline take turns."""
    values = await bodies.read_model(request, RunBody)
    run = await run_in_threadpool(
        service.submit,
        name,
        input=values.input,
        environment=values.environment,
        trigger="api",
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
        "faults": [asdict(fault) for fault in pipeline.config.faults],
        "trusted": pipeline.trusted,
    }
    return json_response(fields, status, raw={"environment"}, headers={"ETag": f'"{pipeline.version}"'})


def _display_value(name: str, value: object) -> object:
    """Return an environment value without credentials. A template is shown as written, and never evaluated."""
    if any(placeholders(value)):
        return without_passwords(as_written(value))
    if value and re.search(CREDENTIAL, name, re.IGNORECASE):
        return MASK
    return without_passwords(value) if isinstance(value, str) else value
