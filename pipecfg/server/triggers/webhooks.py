"""The trigger `webhook`."""

import hmac
import os
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Request
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers

from pipecfg.errors import UsageError
from pipecfg.server.bodies import kind_of, parse_json, read
from pipecfg.server.problems import Problem
from pipecfg.server.service import Pipeline, Service
from pipecfg.server.triggers.keys import same, secret_of
from pipecfg.server.triggers.starting import triggered_by
from pipecfg.spec.triggers import Trigger

MAX_BODY = 1_000_000  # bytes


def router(service: Service) -> APIRouter:
    routes = APIRouter(tags=["webhooks"], responses={"4XX": {"description": "A fault or a refusal"}})

    @routes.get("/api/webhooks")
    def webhooks() -> list[dict[str, Any]]:
        """Each webhook, with its secret if the server made it, or the reason that it is shut."""
        return [
            _described(service, pipeline, trigger)
            for pipeline in service.pipelines()
            for trigger in pipeline.config.triggers
            if trigger.kind == "webhook"
        ]

    @routes.post("/hooks/{name}", status_code=202)
    async def call_webhook(name: str, request: Request) -> dict[str, Any]:
        """Start a run with the body as its input. It takes the webhook's secret, and not the server's token."""
        body = await read(request, MAX_BODY)
        return {"id": await run_in_threadpool(_start, service, name, request, body), "status": "queued"}

    return routes


def _described(service: Service, pipeline: Pipeline, trigger: Trigger) -> dict[str, Any]:
    hook = {"name": trigger.value, "pipeline": pipeline.name, "path": f"/hooks/{trigger.value}"}
    try:
        secret, error = secret_of(service, pipeline, trigger), None
    except UsageError as mistake:
        secret, error = None, str(mistake)
    variable = trigger.secret_variable
    return hook | {"secret": None if variable else secret, "secret_variable": variable, "error": error}


def _start(service: Service, name: str, request: Request, body: bytes) -> int:
    for pipeline, trigger in triggered_by(service, "webhook", name):
        with suppress(UsageError):  # the log has it, and a stranger is not told
            if _proves(request.headers, body, os.fsencode(secret_of(service, pipeline, trigger))):
                break
    else:
        raise Problem(401, "there is no webhook with this name and this secret", {"WWW-Authenticate": "Bearer"})
    if pipeline.config.faults:
        raise Problem(422, "the webhook's pipeline has faults, so it was not started")
    return service.submit(pipeline.name, input=_input(body, kind_of(request)), trigger=str(trigger), from_http=True).id


def _proves(headers: Headers, body: bytes, secret: bytes) -> bool:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    signature = f"sha256={hmac.new(secret, body, 'sha256').hexdigest()}"
    is_bearer = scheme.lower() == "bearer" and same(bearer.strip().encode("latin-1"), secret)
    return is_bearer or same(headers.get("x-hub-signature-256", "").encode("latin-1"), signature.encode())


def _input(body: bytes, kind: str) -> object:
    try:
        return parse_json(body) if body else None
    except Problem:
        if kind.endswith("json"):
            raise
    try:
        return body.decode()
    except UnicodeError:
        raise Problem(422, "the body is not UTF-8 text") from None
