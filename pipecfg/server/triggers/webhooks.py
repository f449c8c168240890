"""The trigger `webhook`: its routes and its secrets."""

import hmac
import os
from contextlib import suppress
from hashlib import sha256
from hmac import compare_digest
from pathlib import Path
from secrets import token_urlsafe
from threading import Lock
from typing import Any

from fastapi import APIRouter, Request
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers

from pipecfg.errors import UsageError
from pipecfg.server.errors import ApiError
from pipecfg.server.http import media_type, parse_json, read_body
from pipecfg.server.pipelines import Pipeline
from pipecfg.server.service import Service
from pipecfg.server.triggers.launcher import pipelines_triggered_by, record_faulty
from pipecfg.spec.triggers import Trigger

MIN_SECRET_LENGTH = 16
MAX_BODY = 1_000_000  # bytes
_secrets_lock = Lock()


def webhook_secret(service: Service, pipeline: Pipeline, trigger: Trigger) -> str:
    """Return a webhook's secret. Raise `UsageError` if it can have none, which keeps the webhook closed."""
    if (name := trigger.secret_variable) is None:
        return _stored_secret(service.state_folder / "webhooks", pipeline, trigger)
    if not pipeline.trusted and name not in service.settings.variables:
        raise UsageError(
            f"a config that was saved over HTTP may not name {name}; the operator can add --allow-env {name}"
        )
    if len(secret := os.environ.get(name, "")) < MIN_SECRET_LENGTH:
        raise UsageError(
            f"set the server's environment variable {name} to a secret of {MIN_SECRET_LENGTH} characters or more"
        )
    if _constant_time_equal(os.fsencode(secret), os.fsencode(service.settings.token)):
        raise UsageError(f"{name} holds the server's token: give the webhook a secret of its own")
    return secret


def _constant_time_equal(offered: bytes, expected: bytes) -> bool:
    """Compare in a time that reveals neither the content nor the length."""
    return compare_digest(sha256(offered).digest(), sha256(expected).digest())


def _stored_secret(folder: Path, pipeline: Pipeline, trigger: Trigger) -> str:
    """Return the secret that the server generated for the webhook, generating it at first use."""
    # Each pipeline has its own, so that another cannot take over its requests by using the same name.
    path = folder / f"{trigger.value}-{sha256(pipeline.name.encode()).hexdigest()[:16]}"
    with _secrets_lock:
        with suppress(FileNotFoundError):
            if len(secret := path.read_text().strip()) >= MIN_SECRET_LENGTH:
                return secret
        folder.mkdir(mode=0o700, exist_ok=True)
        path.touch(mode=0o600)
        path.write_text(secret := token_urlsafe(32))
        return secret


def router(service: Service) -> APIRouter:
    routes = APIRouter(tags=["webhooks"], responses={"4XX": {"description": "A fault or a refusal"}})

    @routes.get("/api/webhooks")
    def webhooks() -> list[dict[str, Any]]:
        """Each webhook, with its secret if the server made it, or the reason that it is shut."""
        return [
            _describe_webhook(service, pipeline, trigger)
            for pipeline in service.pipelines()
            for trigger in pipeline.config.triggers
            if trigger.kind == "webhook"
        ]

    @routes.post("/hooks/{name}", status_code=202)
    async def call_webhook(name: str, request: Request) -> dict[str, Any]:
        """Start a run with the body as its input. It takes the webhook's secret, and not the server's token."""
        body = await read_body(request, MAX_BODY)
        return {"id": await run_in_threadpool(_start, service, name, request, body), "status": "queued"}

    return routes


def _describe_webhook(service: Service, pipeline: Pipeline, trigger: Trigger) -> dict[str, Any]:
    hook = {"name": trigger.value, "pipeline": pipeline.name, "path": f"/hooks/{trigger.value}"}
    try:
        secret, error = webhook_secret(service, pipeline, trigger), None
    except UsageError as failure:
        secret, error = None, str(failure)
    if pipeline.config.faults:
        error = error or "its pipeline has faults"
    variable = trigger.secret_variable
    return hook | {"secret": None if variable else secret, "secret_variable": variable, "error": error}


def _start(service: Service, name: str, request: Request, body: bytes) -> int:
    for pipeline, trigger in pipelines_triggered_by(service, "webhook", name):
        with suppress(UsageError):  # the log has it, and a stranger is not told
            if _is_authenticated(request.headers, body, os.fsencode(webhook_secret(service, pipeline, trigger))):
                break
    else:
        raise ApiError(401, "there is no webhook with this name and this secret", {"WWW-Authenticate": "Bearer"})
    if pipeline.config.faults:
        record_faulty(pipeline, trigger)
        raise ApiError(422, "the webhook's pipeline has faults, so it was not started")
    return service.submit(
        pipeline.name, input=_parse_input(body, media_type(request)), trigger=str(trigger), from_http=True
    ).id


def _is_authenticated(headers: Headers, body: bytes, secret: bytes) -> bool:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    signature = f"sha256={hmac.new(secret, body, 'sha256').hexdigest()}"
    is_bearer = scheme.lower() == "bearer" and _constant_time_equal(bearer.strip().encode("latin-1"), secret)
    return is_bearer or _constant_time_equal(
        headers.get("x-hub-signature-256", "").encode("latin-1"), signature.encode()
    )


def _parse_input(body: bytes, kind: str) -> object:
    try:
        return parse_json(body) if body else None
    except ApiError:
        if kind.endswith("json"):
            raise
    try:
        return body.decode()
    except UnicodeError:
        raise ApiError(422, "the body is not UTF-8 text") from None
