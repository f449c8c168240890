"""Decides which values a journal may keep, and in what form."""

import re
from typing import Any

from pipecfg.bind.values import tables_in
from pipecfg.errors import PipelineError
from pipecfg.security.redaction import CREDENTIAL, Secrets

MAX_KEPT_CELLS = 200_000  # of a table that a call returns; keeping more would slow every run for the few that fail


def serialized(value: object, secrets: Secrets) -> tuple[object, list[bytes]] | None:
    """Return a value as JSON and Parquet; None if it is large, holds a secret or cannot be stored exactly."""
    from pipecfg.state.cache.digests import Uncacheable
    from pipecfg.state.cache.serialize import Serializer

    if isinstance(value, list | tuple | dict | str) and len(value) > MAX_KEPT_CELLS // 10:
        return None
    if any(each.known_rows is None or each.known_rows * len(each.names) > MAX_KEPT_CELLS for each in tables_in(value)):
        return None
    try:
        return (serializer := Serializer(secrets))(value), serializer.tables
    except (Uncacheable, PipelineError):
        return None


def has_credentials(value: Any) -> bool:
    """Return whether a mapping in the value has a key such as `access_token`, as the answer to a login has."""
    if isinstance(value, dict):
        return any(
            re.search(CREDENTIAL, str(key), re.IGNORECASE) or has_credentials(item) for key, item in value.items()
        )
    return isinstance(value, list | tuple) and any(map(has_credentials, value))
