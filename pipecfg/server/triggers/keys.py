"""The secrets of webhooks."""

import os
from contextlib import suppress
from hashlib import sha256
from hmac import compare_digest
from pathlib import Path
from secrets import token_urlsafe
from threading import Lock

from pipecfg.errors import UsageError
from pipecfg.server.service import Pipeline, Service
from pipecfg.spec.triggers import Trigger

SHORTEST = 16
_making = Lock()


def secret_of(service: Service, pipeline: Pipeline, trigger: Trigger) -> str:
    """Raises `UsageError` if the webhook can have none, and so stays shut."""
    if (name := trigger.secret_variable) is None:
        return _made(service.uploads.with_name("webhooks"), pipeline, trigger)
    if not pipeline.trusted and name not in service.settings.variables:
        raise UsageError(
            f"a config that was saved over HTTP may not name {name}; the operator can add --allow-env {name}"
        )
    if len(secret := os.environ.get(name, "")) < SHORTEST:
        raise UsageError(f"set the server's environment variable {name} to a secret of {SHORTEST} characters or more")
    if same(os.fsencode(secret), os.fsencode(service.settings.token)):
        raise UsageError(f"{name} holds the server's token: give the webhook a secret of its own")
    return secret


def same(offered: bytes, expected: bytes) -> bool:
    """In a time that tells neither the content nor the length."""
    return compare_digest(sha256(offered).digest(), sha256(expected).digest())


def _made(folder: Path, pipeline: Pipeline, trigger: Trigger) -> str:
    # Each pipeline has its own, so that another cannot take over its requests by using the same name.
    path = folder / f"{trigger.value}-{sha256(pipeline.name.encode()).hexdigest()[:16]}"
    with _making:
        with suppress(FileNotFoundError):
            if len(secret := path.read_text().strip()) >= SHORTEST:
                return secret
        folder.mkdir(mode=0o700, exist_ok=True)
        path.touch(mode=0o600)
        path.write_text(secret := token_urlsafe(32))
        return secret
