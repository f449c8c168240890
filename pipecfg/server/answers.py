"""The shapes of what the API sends back."""

import json
import re
from collections.abc import Container, Mapping
from typing import Any
from urllib.parse import quote

from starlette.exceptions import HTTPException
from starlette.responses import Response

_BLANK = dict[str, Any](result="null", error=None, faults=[], rows=None, truncated=False, columns=None)


def as_json(
    fields: Mapping[str, Any], status: int = 200, *, raw: Container[str] = (), headers: Mapping[str, str] | None = None
) -> Response:
    """The `raw` fields are JSON text already, which keeps all the digits of a decimal."""
    pairs = (f"{json.dumps(key)}: {value if key in raw else json.dumps(value)}" for key, value in fields.items())
    return Response(f"{{{', '.join(pairs)}}}".encode(errors="backslashreplace"), status, headers, "application/json")


def refusal(problem: HTTPException) -> Response:
    return as_json({"error": problem.detail, "faults": []}, problem.status_code, headers=problem.headers)


def failure(reply: Mapping[str, Any]) -> Response:
    """Of a graph or a preview."""
    fields = {"error": reply["error"], "faults": reply.get("faults", [])}
    return as_json(fields, 403 if reply.get("code") == 403 else 422)


def of_run(id: int, reply: Mapping[str, Any]) -> Response:
    fields = {"id": id, "status": reply["status"]} | {key: reply.get(key, value) for key, value in _BLANK.items()}
    return as_json(fields, reply.get("code", 200), raw={"result"})


def as_file(id: int, data: bytes, name: str, mime_type: str) -> Response:
    """An attachment. The guard's sandbox keeps it from being a page even where it is opened."""
    name = re.split(r"[/\\]", name)[-1] or "result"
    spelt = quote(name, errors="replace")
    disposition = f'filename="{name}"' if spelt == name else f"filename*=utf-8''{spelt}"
    kind = mime_type if re.fullmatch(r"[\w.+-]+/[\w.+-]+", mime_type, re.ASCII) else "application/octet-stream"
    headers = {"Content-Disposition": f"attachment; {disposition}", "Content-Type": kind, "X-Run-Id": str(id)}
    return Response(data, headers=headers)
