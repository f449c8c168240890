"""Build the API's responses."""

import json
import re
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from starlette.exceptions import HTTPException
from starlette.responses import FileResponse, Response

_RUN_DEFAULTS = dict[str, Any](result="null", error=None, faults=[], rows=None, truncated=False, columns=None)


def json_response(
    fields: Mapping[str, Any], status: int = 200, *, raw: Container[str] = (), headers: Mapping[str, str] | None = None
) -> Response:
    """Return the fields as a JSON object. Those in `raw` are JSON text already, which keeps a decimal's digits."""
    pairs = (f"{json.dumps(key)}: {value if key in raw else json.dumps(value)}" for key, value in fields.items())
    return Response(f"{{{', '.join(pairs)}}}".encode(errors="backslashreplace"), status, headers, "application/json")


def error_response(error: HTTPException) -> Response:
    return json_response({"error": error.detail, "faults": []}, error.status_code, headers=error.headers)


def inspection_error_response(reply: Mapping[str, Any]) -> Response:
    """Return the response for a graph or a preview that failed."""
    fields = {"error": reply["error"], "faults": reply.get("faults", [])}
    return json_response(fields, 403 if reply.get("code") == 403 else 422)


def rows_response(reply: Mapping[str, Any]) -> Response:
    """Return the response for the first rows of a step or a file."""
    if reply["status"] != "succeeded":
        return inspection_error_response(reply)
    return json_response({key: value for key, value in reply.items() if key != "status"}, raw={"rows", "value"})


def run_response(id: int, reply: Mapping[str, Any]) -> Response:
    fields = {"id": id, "status": reply["status"]} | {
        key: reply.get(key, value) for key, value in _RUN_DEFAULTS.items()
    }
    return json_response(fields, reply.get("code", 200), raw={"result"})


def file_response(id: int, data: bytes, name: str, mime_type: str) -> Response:
    """Return an attachment. The middleware's sandbox policy stops it from acting as a page if it is opened."""
    name = re.split(r"[/\\]", name)[-1] or "result"
    quoted = quote(name, errors="replace")
    disposition = f'filename="{name}"' if quoted == name else f"filename*=utf-8''{quoted}"
    kind = mime_type if re.fullmatch(r"[\w.+-]+/[\w.+-]+", mime_type, re.ASCII) else "application/octet-stream"
    headers = {"Content-Disposition": f"attachment; {disposition}", "Content-Type": kind, "X-Run-Id": str(id)}
    return Response(data, headers=headers)


def data_response(path: Path) -> Response:
    """Return a file of the user's as an attachment, with a type that no browser shows as a page or runs."""
    return FileResponse(path, filename=path.name, media_type="application/octet-stream")
