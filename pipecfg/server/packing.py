"""A result on its way out of a worker: a table as Parquet, a file as its bytes, and anything else as JSON."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from pipecfg.content import Content
from pipecfg.errors import PipelineError
from pipecfg.protocols import Table
from pipecfg.run.to_json import to_json
from pipecfg.security.redaction import Secrets
from pipecfg.server.masking import masked_bytes, masked_frame, masked_json, masked_text
from pipecfg.server.settings import KEPT_BYTES, MAX_VALUE, PAGE
from pipecfg.server.tasks import ABOUT, FILE, TABLE, VALUE
from pipecfg.tables.columns import type_name
from pipecfg.tables.table import to_table


class Rows(NamedTuple):
    frame: pl.DataFrame
    total: int | None  # None where there are more, uncounted


def held(result: object, most: int) -> object:
    """With a table's first rows computed."""
    if not isinstance(result, Table):
        return result
    table = to_table(result)
    frame = table.first(most + 1).collect()
    return Rows(frame.head(most), frame.height if frame.height <= most else table.known_rows)


def columns_of(frame: pl.DataFrame) -> dict[str, str]:
    return {name: type_name(dtype) for name, dtype in frame.schema.items()}


def page(frame: pl.DataFrame) -> tuple[str, int]:
    """As JSON, with the number of rows in it: fewer than all if they are too large, but at least one."""
    while frame.height > 1 and frame.estimated_size() > MAX_VALUE / 4:
        frame = frame.head(frame.height // 2)
    return to_json(frame.to_dicts()), frame.height


def packed(result: object, secrets: Secrets, folder: Path) -> dict[str, Any]:
    """Keeps it in the folder, and gives the fields of the answer. `result` among them is JSON text."""
    try:
        folder.mkdir()
        about, shown = _kept(result, secrets, folder)
        (folder / ABOUT).write_text(json.dumps(about))
    except (PipelineError, OSError, RecursionError, ValueError, pl.exceptions.PolarsError) as error:
        return {"error": f"the result cannot be sent: {secrets.mask(str(error))}"}
    return about | shown


def _kept(result: object, secrets: Secrets, folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    if isinstance(result, Rows):
        frame = masked_frame(result.frame, secrets)
        frame.write_parquet(folder / TABLE)
        text, count = page(frame.head(PAGE))
        about = {"rows": result.total, "kept": frame.height, "columns": columns_of(frame)}
        return about, {"result": _within_limit(text), "truncated": count != result.total}
    about = {}
    if isinstance(result, Content):
        if result.size > KEPT_BYTES:
            raise PipelineError(f"it is over {KEPT_BYTES:,} bytes; save it instead")
        (folder / FILE).write_bytes(masked_bytes(result.data, secrets))
        file = {"name": masked_text(result.name, secrets), "mime_type": masked_text(result.mime_type, secrets)}
        about = {"file": file}
    text = _within_limit(masked_json(result, secrets))
    (folder / VALUE).write_text(text, "utf-8", "backslashreplace")
    return about, {"result": text}


def _within_limit(text: str) -> str:
    if len(text) > MAX_VALUE:
        raise PipelineError(f"as JSON it is over {MAX_VALUE:,} characters; write it to a file instead")
    return text
