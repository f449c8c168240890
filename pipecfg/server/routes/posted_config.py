"""The route that runs a posted config, with its files."""

import json
import re
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.concurrency import run_in_threadpool

from pipecfg.errors import ConfigError
from pipecfg.server import bodies
from pipecfg.server.errors import ApiError
from pipecfg.server.routes.dependencies import BINARY, TEXT, ServiceDep, Wait, request_body, respond_to_run
from pipecfg.server.tasks import POSTED, Task
from pipecfg.spec.document import MAX_BYTES, YamlMapping, parse_yaml

router = APIRouter(tags=["runs"])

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


@router.post("/run", openapi_extra=request_body(_BODY))
async def run_config(service: ServiceDep, request: Request, wait: Wait = True) -> Response:
    """Run a config that is not in the folder. It reads the files that come with it by their names."""
    with bodies.Uploads(service.uploads, service.confinement) as uploads:
        if bodies.media_type(request) == "multipart/form-data":
            fields = await uploads.add_form(request, with_config=True)
            if len(fields) != 1:
                raise ApiError(422, "a form has one config, as text or as a YAML file, and any other part is a file")
            text = fields[0][1]
        elif bodies.media_type(request) == "application/json":
            text = await run_in_threadpool(_from_json, await bodies.read_object(request), uploads)
        else:
            text = bodies.config_text(await bodies.read_body(request, MAX_BYTES))
            text = await run_in_threadpool(_from_yaml, text, uploads)
        task = Task("run", POSTED, uploads.confinement, text.removeprefix("\ufeff"))
        run = await run_in_threadpool(service.start, task, "api", awaited=wait)
    return await respond_to_run(run, wait)


def _from_json(config: dict[str, Any], uploads: bodies.Uploads) -> str:
    """Save the config's files and return the rest as text.

    JSON is YAML, and this layout lets a fault quote its line.
    """
    uploads.add_base64(config.pop("files", {}))
    return bodies.config_text(json.dumps(config, indent=1).encode())


def _from_yaml(text: str, uploads: bodies.Uploads) -> str:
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
