"""The JSON files in which the server keeps what must outlast it."""

import json
from pathlib import Path
from typing import Any

from pipecfg.errors import PipelineError
from pipecfg.state.home import sync

# A change to the fields of a record, in `accepted.py` or `triggers/files.py`, takes a new version and a new fixture.
VERSION = 1


def write_record(path: Path, fields: dict[str, Any], *, durable: bool = True) -> None:
    """Replace the record as a whole. If `durable`, it is on the disk when this returns."""
    path.parent.mkdir(mode=0o700, exist_ok=True)
    (temporary := path.with_suffix(".tmp")).touch(mode=0o600)
    temporary.write_text(json.dumps({"version": VERSION} | fields))
    if durable:
        sync(temporary)
    temporary.replace(path)
    if durable:
        sync(path.parent)


def read_record(path: Path) -> dict[str, Any]:
    """Return the record's fields. Raise `PipelineError` if it is damaged or too new."""
    try:
        fields: dict[str, Any] = json.loads(path.read_bytes())
        is_newer = fields.pop("version") > VERSION
    except (ValueError, LookupError, TypeError, AttributeError):
        raise PipelineError(f"{path} is damaged: delete it") from None
    if is_newer:
        raise PipelineError(f"{path} was written by a newer pipecfg: upgrade, or delete it")
    return fields
