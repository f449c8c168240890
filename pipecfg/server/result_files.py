"""Save a worker's result: a table as Parquet, a file as its bytes, and anything else as JSON."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

from pipecfg.content import Content
from pipecfg.errors import PipelineError
from pipecfg.protocols import Table
from pipecfg.run.to_json import to_json
from pipecfg.security.redaction import Secrets
from pipecfg.server.masking import mask_bytes, mask_frame, mask_text, to_masked_json
from pipecfg.server.settings import MAX_RESPONSE_JSON, MAX_RESULT_BYTES, PAGE_ROWS
from pipecfg.server.tasks import CONTENT_FILE, METADATA_FILE, TABLE_FILE, VALUE_FILE
from pipecfg.tables.columns import type_name
from pipecfg.tables.printing import printable
from pipecfg.tables.table import to_table


class TableHead(NamedTuple):
    """The first rows of a table, and how many it has in all."""

    frame: pl.DataFrame
    total: int | None  # None where there are more, uncounted


def collect_head(result: object, limit: int) -> object:
    """Compute a table's first rows. Return any other result unchanged."""
    if not isinstance(result, Table):
        return result
    table = to_table(result)
    frame = table.first(limit + 1).collect()
    return TableHead(frame.head(limit), frame.height if frame.height <= limit else table.known_rows)


def column_types(frame: pl.DataFrame) -> dict[str, str]:
    return {name: type_name(dtype) for name, dtype in frame.schema.items()}


def json_page(frame: pl.DataFrame) -> tuple[str, int]:
    """Return rows as JSON, and their number. It is fewer than all if they are too large, but at least one."""
    while frame.height > 1 and frame.estimated_size() > MAX_RESPONSE_JSON / 4:
        frame = frame.head(frame.height // 2)
    return to_json(printable(frame).to_dicts()), frame.height


def save_result(result: object, secrets: Secrets, folder: Path) -> dict[str, Any]:
    """Save the result in the folder, and return the fields of the reply. Their `result` is JSON text."""
    try:
        folder.mkdir(exist_ok=True)
        metadata, fields = _write_files(result, secrets, folder)
        (folder / METADATA_FILE).write_text(json.dumps(metadata))
    except (PipelineError, OSError, RecursionError, ValueError, pl.exceptions.PolarsError) as error:
        return {"error": f"the result cannot be sent: {secrets.mask(str(error))}"}
    return metadata | fields


def _write_files(result: object, secrets: Secrets, folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    if isinstance(result, TableHead):
        frame = mask_frame(result.frame, secrets)
        frame.write_parquet(folder / TABLE_FILE)
        text, count = json_page(frame.head(PAGE_ROWS))
        metadata = {"rows": result.total, "kept": frame.height, "columns": column_types(frame)}
        return metadata, {"result": _within_limit(text), "truncated": count != result.total}
    metadata = {}
    if isinstance(result, Content):
        if result.size > MAX_RESULT_BYTES:
            raise PipelineError(f"it is over {MAX_RESULT_BYTES:,} bytes; save it instead")
        (folder / CONTENT_FILE).write_bytes(mask_bytes(result.data, secrets))
        file = {"name": mask_text(result.name, secrets), "mime_type": mask_text(result.mime_type, secrets)}
        metadata = {"file": file}
    text = _within_limit(to_masked_json(result, secrets))
    (folder / VALUE_FILE).write_text(text, "utf-8", "backslashreplace")
    return metadata, {"result": text}


def _within_limit(text: str) -> str:
    if len(text) > MAX_RESPONSE_JSON:
        raise PipelineError(f"as JSON it is over {MAX_RESPONSE_JSON:,} characters; write it to a file instead")
    return text
