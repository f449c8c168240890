"""Read request bodies and uploads, within the size limits."""

import json
import shutil
from base64 import b64decode
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from secrets import token_hex
from typing import IO, Any, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import UploadFile
from starlette.requests import Request

from pipecfg.errors import Refused
from pipecfg.security.confinement import Confinement
from pipecfg.security.confinement.paths import upload_path
from pipecfg.server.errors import ApiError
from pipecfg.server.middleware import too_large
from pipecfg.server.settings import MAX_JSON, MAX_NESTING, MAX_UPLOADS
from pipecfg.spec.document import MAX_BYTES

Model = TypeVar("Model", bound=BaseModel)


def media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


async def read_body(request: Request, limit: int) -> bytes:
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > limit:
            raise too_large(limit)
    return bytes(data)


def config_text(data: bytes) -> str:
    if len(data) > MAX_BYTES:
        raise ApiError(413, f"the config is too large: the limit is {MAX_BYTES:,} bytes")
    try:
        return data.decode()
    except UnicodeError:
        raise ApiError(422, "the config is not UTF-8 text") from None


async def read_object(request: Request) -> dict[str, Any]:
    """Return the body as a JSON object. An empty body is an empty object."""
    data = await read_body(request, MAX_JSON)
    value = await run_in_threadpool(parse_json, data) if data.strip() else {}
    if not isinstance(value, dict):
        raise ApiError(422, "the body must be a JSON object")
    return value


async def read_model(request: Request, model: type[Model]) -> Model:
    try:
        return model.model_validate(await read_object(request), strict=True)
    except ValidationError as error:
        raise validation_error(error.errors()) from None


def validation_error(errors: Any) -> ApiError:
    return ApiError(422, "; ".join(f"{'.'.join(map(str, each['loc']))[:100]}: {each['msg']}" for each in errors[:10]))


def parse_json(data: bytes) -> Any:
    def refuse(word: str) -> None:
        raise ValueError(f"it has no {word}")

    too_deep = ApiError(422, f"the body is nested too deeply: the limit is {MAX_NESTING} levels")
    try:
        level = [value := json.loads(data, parse_constant=refuse)]
        for _ in range(MAX_NESTING + 1):
            "".join(each for each in level if isinstance(each, str)).encode()
            inner = (chain(each, each.values()) if isinstance(each, dict) else each for each in _containers(level))
            if not (level := list(chain.from_iterable(inner))):
                return value
    except RecursionError:
        raise too_deep from None
    except UnicodeError:
        raise ApiError(422, "the body is not UTF-8 text") from None
    except ValueError as error:
        raise ApiError(422, f"the body is not JSON: {error}") from None
    raise too_deep


def _containers(values: list[Any]) -> Iterator[Any]:
    return (each for each in values if isinstance(each, list | dict))


class Uploads:
    """The files of one request, in a folder that is created with the first of them."""

    def __init__(self, parent: Path, confinement: Confinement) -> None:
        self._folder = parent / token_hex(16)
        self._confinement = replace(confinement, uploads=self._folder)
        self.types: dict[str, str | None] = {}  # by name

    @property
    def confinement(self) -> Confinement:
        return self._confinement if self.types else replace(self._confinement, uploads=None)

    def __enter__(self) -> "Uploads":
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        if kind:  # otherwise a run has them now
            shutil.rmtree(self._folder, ignore_errors=True)

    def add_base64(self, files: object) -> None:
        if not isinstance(files, dict) or not all(isinstance(each, str) for pair in files.items() for each in pair):
            raise ApiError(422, "'files' is a mapping of names to base64 text")
        for name, text in files.items():
            with self._create_file(name) as file:
                try:
                    file.write(b64decode("".join(text.split()), validate=True))
                except ValueError:
                    raise ApiError(422, f"the file '{name}' is not base64") from None

    async def add_stream(self, name: str, kind: str, chunks: AsyncIterator[bytes]) -> None:
        with self._create_file(name, kind) as file:
            async for chunk in chunks:
                file.write(chunk)

    async def add_form(self, request: Request, *, with_config: bool = False) -> list[tuple[str, str]]:
        """Save a form's files, and return its other fields. A config counts as a field, however it is sent."""
        fields = []
        async with request.form(max_files=MAX_UPLOADS + 1, max_fields=100, max_part_size=MAX_BYTES) as form:
            for key, part in form.multi_items():
                if not isinstance(part, UploadFile):
                    fields.append((key, part))
                elif with_config and (key == "config" or (part.filename or "").endswith((".yaml", ".yml"))):
                    fields.append((key, config_text(await part.read(MAX_BYTES + 1))))
                else:
                    with self._create_file(part.filename or key, part.content_type) as file:
                        await run_in_threadpool(shutil.copyfileobj, part.file, file)
        return fields

    @contextmanager
    def _create_file(self, name: str, kind: str | None = None) -> Iterator[IO[bytes]]:
        if len(name.encode(errors="replace")) > 200 or len(self.types) >= MAX_UPLOADS:
            raise ApiError(422, f"the limits are {MAX_UPLOADS} uploads, and 200 bytes for the name of each")
        try:
            (path := upload_path(self._confinement, name)).parent.mkdir(parents=True, exist_ok=True)
            file = path.open("xb")
        except Refused as error:
            raise ApiError(403, str(error)) from None
        except (FileExistsError, NotADirectoryError):
            raise ApiError(422, f"the name '{name}' clashes with that of another upload") from None
        self.types[name] = None if kind in ("", "application/octet-stream") else kind
        with file:
            yield file
