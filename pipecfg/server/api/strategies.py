"""The strategies, standard and the folder's own: their reference, their schema, and calling one."""

import json
from asyncio import wrap_future
from dataclasses import replace
from email.message import Message
from functools import cache
from mimetypes import guess_extension
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.concurrency import run_in_threadpool

from pipecfg.bind.registry import Registry
from pipecfg.errors import UsageError
from pipecfg.expressions.signatures import AGGREGATES, SCALARS, WINDOWS
from pipecfg.formats.registry import STANDARD_FORMATS
from pipecfg.run.to_json import to_json
from pipecfg.server import http
from pipecfg.server.api import BINARY, CatalogueDep, ServiceDep, Wait, request_body, respond_to_run
from pipecfg.server.errors import ApiError
from pipecfg.server.settings import CALLED, CONTENT_FILE, Task
from pipecfg.server.task_context import table_files
from pipecfg.spec.document import yaml_value
from pipecfg.spec.scalars import parse_scalar
from pipecfg.strategies import STANDARD
from pipecfg.views import reference
from pipecfg.views.schema import json_schema

router = APIRouter(tags=["strategies"])

_BODY = {
    "application/json": {"type": "object", "description": "The arguments, and `input`.", "examples": [{"value": 1}]},
    "multipart/form-data": {"type": "object", "properties": {"file": BINARY}},
    "application/octet-stream": BINARY,
}
_FORMS = ("multipart/form-data", "application/x-www-form-urlencoded")
_ARGUMENTS, _INPUT_KIND = "arguments.yaml", "input.as"  # with a dot, which no parameter has in its name


@router.get("/strategies")
def list_strategies(catalogue: CatalogueDep) -> list[dict[str, Any]]:
    """The reference. The folder's own come last, each with its `module`. Listing them imports those modules.

    Of two with one name, the standard one counts, or else that of the first module by name.
    """
    return [*_standard(), *(strategy for _, strategy in sorted(catalogue.strategies().items()))]


@cache
def _standard() -> list[dict[str, Any]]:
    registry = Registry()
    formats = sorted({word for format in STANDARD_FORMATS for word in (format.name, *format.suffixes)})
    return [
        reference.describe_strategy(registry[name]) | {"formats": formats if name in ("read", "write") else []}
        for name in registry.names()
    ]


@router.get("/functions")
def list_functions() -> dict[str, str]:
    """The everyday SQL functions, each with the types that it takes and gives."""
    return SCALARS | AGGREGATES | WINDOWS


@router.get("/schema")
@cache
def config_schema() -> dict[str, Any]:
    """The JSON Schema of a config."""
    return json_schema(Registry())


@router.get("/strategies/{name}/call", operation_id="call_by_query")
@router.post("/strategies/{name}/call", openapi_extra=request_body(_BODY, required=False))
async def call(
    service: ServiceDep, catalogue: CatalogueDep, request: Request, name: str, wait: Wait = True
) -> Response:
    """Arguments come from the query, a form or JSON. A posted file is the input; a content object comes back as one.

    `read` and the standard table strategies read that file as a table, and with the field `input.as=table` any
    function gets it as one. The argument for a second table, as in `join`, may name a file that is posted or in the
    folder. The field `arguments.yaml` holds arguments that are lists or mappings.
    """
    if not name.isprintable() or len(name) > 100:
        raise ApiError(404, "there is no such strategy")
    user_strategy = None if name in STANDARD else (await run_in_threadpool(catalogue.strategies)).get(name)
    kind, arguments = http.media_type(request), dict[str, Any]()
    texts = [(key, text) for key, text in request.query_params.multi_items() if key != "wait"]
    with http.Uploads(service.uploads, service.confinement) as uploads:
        if kind in _FORMS:
            texts += await uploads.add_form(request)
        elif kind == "application/json" and "content-disposition" not in request.headers:
            arguments = await http.read_object(request)
        elif request.headers.get("content-length", "0") != "0" or "transfer-encoding" in request.headers:
            await uploads.add_stream(_file_name(request), kind, request.stream())
        for text in (text for key, text in texts if key == _ARGUMENTS):
            arguments |= await run_in_threadpool(_from_yaml, text)
        as_table = (_INPUT_KIND, "table") in texts
        for key, text in (field for field in texts if field[0] not in (_ARGUMENTS, _INPUT_KIND)):
            if key in arguments:
                raise ApiError(422, f"'{key[:100]}' is given twice")
            arguments[key] = parse_scalar(text)
        input, tables = arguments.pop("input", None), table_files(name, arguments).values()
        files = {file: kind for file, kind in uploads.types.items() if file not in tables}
        if input is not None and files:
            raise ApiError(422, "a posted file is the input, so leave 'input' out")
        task = Task(
            "run", CALLED, uploads.confinement, strategy=name, arguments=arguments, input=input, input_files=files
        )
        task = replace(task, module=user_strategy["module"] if user_strategy else None, as_table=as_table)
        run = await run_in_threadpool(service.start, task, f"call {name}", awaited=wait)
    if wait and (file := (await wrap_future(run.done)).get("file")):
        data = await run_in_threadpool((service.results.path(run.id) / CONTENT_FILE).read_bytes)
        return http.file_response(run.id, data, **file)
    return await respond_to_run(run, wait)


def _from_yaml(text: str) -> dict[str, Any]:
    try:
        value = yaml_value(text) or {}
    except UsageError as error:
        raise ApiError(422, f"the arguments cannot be read: {error}") from None
    if not isinstance(value, dict):
        raise ApiError(422, f"'{_ARGUMENTS}' must be a mapping")
    return dict(json.loads(to_json(value)))  # as if they had come as JSON, which is how a queued run is stored


def _file_name(request: Request) -> str:
    header = Message()
    header["Content-Disposition"] = request.headers.get("content-disposition", "")
    return header.get_filename() or f"upload{guess_extension(http.media_type(request)) or ''}"
