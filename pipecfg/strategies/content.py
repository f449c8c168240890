"""Strategies that load and save files as they are."""

import io
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any

from pipecfg.content import Content, Contents, json_default
from pipecfg.errors import DataError, UsageError
from pipecfg.formats.listing import list_files
from pipecfg.plugins import ReadPath, WritePath, strategy
from pipecfg.protocols import StrategyContext, Table, Validator, loaded_class
from pipecfg.security.confinement import guard
from pipecfg.storage.locations import is_url
from pipecfg.write.targets import add_files, staged

MAX_LOADED_BYTES = 2 << 30


def _check_path(path: str) -> None:
    if is_url(path):
        raise UsageError("'path' must be a local path; `request` fetches from a URL and sends to one")
    if not path or "\0" in path:
        raise UsageError("'path' must name a file or a folder")


LocalInput = Annotated[ReadPath, Validator(_check_path)]
LocalOutput = Annotated[WritePath, Validator(_check_path)]


@strategy(effects=False, cacheable=False, takes_input=False)  # what it gives has the files' times
def load(context: StrategyContext, *, path: LocalInput) -> Content | Contents:
    """Load a file of any kind as a content object; or a folder or glob as a collection of them, in name order.

    Each has `name`, `size`, `mime_type`, `created`, `modified` and `data`.

    - load: orders.csv
    - load: "exports/*.csv"
    """
    with _os_errors(f"{path} cannot be read"):
        files = list_files(path.text, path.folder, context.later_outputs)
        if sum(file.stat().st_size for file in files.values()) > MAX_LOADED_BYTES:
            raise DataError(f"{path} is too large: one `load` holds at most {MAX_LOADED_BYTES >> 30} GB")
        loaded = [_content_of(name, file) for name, file in files.items()]
    return loaded[0] if path.path.is_file() else Contents(loaded, path.text)


def _content_of(name: str, file: Path) -> Content:
    status = file.stat()
    born = getattr(status, "st_birthtime", min(status.st_ctime, status.st_mtime))  # Linux does not tell
    created, modified = (datetime.fromtimestamp(moment, UTC) for moment in (born, status.st_mtime))
    return Content(name, file.read_bytes(), created=created, modified=modified)


@strategy(passes_on=True, repeatable=True)
def save(context: StrategyContext, *, input: Any = None, path: LocalOutput) -> Any:
    """Save a content object, text or bytes as a file, or a collection into a folder, and hand it on.

    A mapping or a list is saved as `.json`, and a matplotlib figure as the picture that the suffix names.
    One object goes into a folder, under its own name, if the path is a folder or ends in `/`.

    - save: {input: Done, path: out/status.txt}
    """
    label, target = path.text, path.path
    with _os_errors(f"cannot write {path}"):
        is_folder = label.endswith(("/", os.sep)) or target.is_dir()
        is_json = target.suffix.lower() == ".json" and not is_folder
        is_collection = isinstance(input, list | tuple) and all(isinstance(item, Content) for item in input)
        if is_collection and (input or not is_json):
            _save_into(label, input, context)
        elif not is_folder:
            data = _to_bytes(input, target.suffix.lower())
            with staged(label, target) as temporary:
                temporary.write_bytes(data)
            context.wrote(label)
        elif isinstance(input, Content):
            _save_into(label, [input], context)
        else:
            raise UsageError(f"{path} is a folder, and the input has no name; name a file in it")
    return input


def _to_bytes(value: Any, suffix: str) -> bytes:
    if isinstance(value, Content | str | bytes | bytearray):
        return (value if isinstance(value, Content) else Content("", value, "text/plain")).data
    if isinstance(value, Mapping | list | tuple):
        if suffix != ".json":
            raise UsageError("a mapping or a list is saved in a file that ends in .json; `write` takes rows", "path")
        try:
            return (
                f"{json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False, default=json_default)}\n".encode()
            )
        except (TypeError, ValueError) as error:
            raise DataError(f"the input cannot be saved as JSON: {error}") from None
    if isinstance(value, loaded_class("matplotlib.artist", "Artist")):
        figure = value.figure.figure  # pandas' `plot` returns the axes
        if suffix[1:] not in figure.canvas.get_supported_filetypes():
            raise UsageError("a figure is saved in a file that ends in .png, .svg, .pdf or the like", "path")
        figure.savefig(picture := io.BytesIO(), format=suffix[1:], dpi=150, bbox_inches="tight")
        return picture.getvalue()
    kind = "a table, which `write` takes" if isinstance(value, Table) else type(value).__name__
    raise UsageError(f"the input must be a content object, text, bytes, a mapping, a list or a figure, not {kind}")


def _save_into(label: str, contents: Sequence[Content], context: StrategyContext) -> None:
    if not contents:
        return
    save_all(label, context.path(label), contents)
    context.wrote(Path(label, contents[0].name).as_posix() if len(contents) == 1 else label)


def save_all(label: str, folder: Path, contents: Sequence[Content]) -> None:
    """Put files into a local folder, all or nothing."""
    with _os_errors(f"cannot write {label}"):
        files = _targets(label, folder := Path(os.path.realpath(folder)), contents)
        add_files(label, folder, {target: content.data for target, content in files.items()})


def _targets(label: str, folder: Path, contents: Sequence[Content]) -> dict[Path, Content]:
    """Return each file by its target. Whatever could stop one of them is found here, before any is written."""
    files: dict[Path, Content] = {}
    for content in contents:
        name = PureWindowsPath(content.name)  # which splits at both kinds of slash
        is_plain = name.parts and not name.root and ".." not in name.parts and "\0" not in content.name
        target = Path(os.path.realpath(folder / content.name)) if is_plain else folder
        if folder not in target.parents:
            raise DataError(f"the name {content.name!r} does not lead to a file inside {label}")
        guard().write(folder / content.name)
        if target in files:
            raise DataError(f"two files are named {content.name!r}; give each its own name")
        files[target] = content
    for target, content in files.items():
        nearest = next(folder for folder in (target, *target.parents) if folder.exists())
        if target.is_dir() or (nearest != target and not nearest.is_dir()) or files.keys() & set(target.parents):
            raise DataError(f"cannot write {content.name!r} into {label}: a file and a folder would have one name")
        if not all(os.access(folder, os.W_OK) for folder in (nearest, *[target.parent] * (nearest == target))):
            raise DataError(f"cannot write {content.name!r} into {label}: it is read-only")
    return files


@contextmanager
def _os_errors(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"{what}: {error.strerror}") from error
