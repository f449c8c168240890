"""The folder's pipelines: listing, reading, saving and running."""

import re
from dataclasses import asdict
from typing import Annotated, Any

from fastapi import APIRouter, Header, Request, Response
from pydantic import BaseModel
from starlette.concurrency import run_in_threadpool

from pipecfg.errors import CREDENTIAL, without_passwords
from pipecfg.run.to_json import to_json
from pipecfg.security.redaction import MASK
from pipecfg.server import bodies
from pipecfg.server.answers import as_json
from pipecfg.server.pipelines import Pipeline
from pipecfg.server.routes.shared import TEXT, Cataloguing, Serving, Wait, outcome, takes
from pipecfg.spec.document import MAX_BYTES
from pipecfg.spec.templates import placeholders
from pipecfg.views.labels import as_written

router = APIRouter(prefix="/pipelines", tags=["pipelines"])

Condition = Annotated[str | None, Header()]


class Values(BaseModel, extra="forbid"):
    input: Any = None
    environment: dict[str, Any] | None = None


@router.get("")
def list_pipelines(service: Serving, catalogue: Cataloguing) -> list[dict[str, Any]]:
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
def read_pipeline(service: Serving, name: str) -> Response:
    """Its text, the version of that text, and the environment values that it declares."""
    return _described(service.configs.named(name))


@router.put("/{name}", openapi_extra=takes({"application/yaml": TEXT, "text/plain": TEXT}))
async def save_pipeline(
    service: Serving, request: Request, name: str, if_match: Condition = None, if_none_match: Condition = None
) -> Response:
    """Create or replace it, and so confine it. `If-Match: VERSION` or `If-None-Match: *` spares another's work."""
    text = bodies.config_text(await bodies.read(request, MAX_BYTES))
    version = None if if_match is None else if_match.removeprefix("W/").strip('"')
    saved, is_new = await run_in_threadpool(service.configs.save, name, text, version, only_new=if_none_match == "*")
    return _described(saved, 201 if is_new else 200)


@router.post("/{name}/run", openapi_extra=takes({"application/json": Values.model_json_schema()}, required=False))
async def run_pipeline(service: Serving, request: Request, name: str, wait: Wait = True) -> Response:
    """Runs of one pipeline take turns."""
    values = await bodies.read_model(request, Values)
    run = await run_in_threadpool(
        service.submit, name, input=values.input, environment=values.environment, trigger="api", from_http=True
    )
    return await outcome(run, wait)


def _described(pipeline: Pipeline, status: int = 200) -> Response:
    fields = {
        "name": pipeline.name,
        "text": pipeline.text,
        "version": pipeline.version,
        "environment": to_json({name: _shown(name, value) for name, value in pipeline.config.environment.items()}),
        "faults": [asdict(fault) for fault in pipeline.config.faults],
        "trusted": pipeline.trusted,
    }
    return as_json(fields, status, raw={"environment"}, headers={"ETag": f'"{pipeline.version}"'})


def _shown(name: str, value: object) -> object:
    """A template is shown as it was typed, and never worked out."""
    if any(placeholders(value)):
        return without_passwords(as_written(value))
    if value and re.search(CREDENTIAL, name, re.IGNORECASE):
        return MASK
    return without_passwords(value) if isinstance(value, str) else value
