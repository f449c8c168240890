"""Saves what a worker's run leaves, with secrets masked: its result, its messages, and its bad and rejected rows."""

import json
import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from stat import S_ISREG
from typing import Any, NamedTuple
from zipfile import ZipFile

import polars as pl

from pipecfg.column import type_name
from pipecfg.content import Content
from pipecfg.context import PipelineContext
from pipecfg.errors import PipelineError
from pipecfg.protocols import Table, current_step
from pipecfg.run.events import Event
from pipecfg.run.to_json import to_json
from pipecfg.security.confinement.paths import real_path
from pipecfg.security.redaction import MASK, Secrets
from pipecfg.server.data_files import DataFiles
from pipecfg.server.settings import (
    ARTIFACTS_FILE,
    CONTENT_FILE,
    MAX_ARTIFACTS,
    MAX_OUTPUT_BYTES,
    MAX_RESPONSE_JSON,
    MAX_RESULT_BYTES,
    MAX_RESULT_ROWS,
    METADATA_FILE,
    PAGE_ROWS,
    TABLE_FILE,
    VALUE_FILE,
    bad_rows_file,
    output_folder,
)
from pipecfg.spec.model import StepSpec
from pipecfg.storage.locations import FileStamp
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


def head_fields(result: object, secrets: Secrets) -> dict[str, Any]:
    """Return the fields of the reply for a table's first rows, or for another value."""
    if not isinstance(result, TableHead):
        return {"value": to_masked_json(result, secrets)}
    frame = mask_frame(result.frame, secrets)
    rows, count = json_page(frame)
    return {"columns": column_types(frame), "names": frame.columns, "rows": rows, "truncated": count != result.total}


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


_log = logging.getLogger("pipecfg")


class Messages(logging.Handler):
    """What the steps log. At the limit it keeps the first ones and the last."""

    def __init__(self) -> None:
        super().__init__()
        self._records: list[logging.LogRecord] = []
        self._left_out = 0

    @contextmanager
    def collecting(self) -> Iterator[None]:
        _log.addHandler(self)
        try:
            yield
        finally:
            _log.removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        if len(self._records) >= MAX_ARTIFACTS:
            self._records.pop()
            self._left_out += 1
        self._records.append(record)

    def masked(self, secrets: Secrets) -> list[dict[str, str]]:
        found = [
            {"level": record.levelname.lower(), "text": secrets.mask(record.getMessage())[:4000]}
            for record in self._records
        ]
        if self._left_out:
            found.insert(-1, {"level": "info", "text": f"… {self._left_out:,} more"})
        return found


@dataclass
class _BadRows:
    step: StepSpec
    table: Table
    head: TableHead
    is_rejected: bool


class Artifacts:
    """A run listener. It computes bad rows as soon as they are found, since a later step may replace their source."""

    def __init__(self, pc: PipelineContext, files: DataFiles) -> None:
        self._pc, self._files, self.messages = pc, files, Messages()
        self._bad_rows: list[_BadRows] = []
        self._written: dict[Path, tuple[str, object]] = {}  # with the name in history and the version of each

    def after_write(self, event: Event) -> None:
        step = current_step.get()
        assert event.target is not None
        path = real_path((step.folder if step else self._files.root) / event.target)
        self._written[path] = event.target, _version(path)

    def after_reject(self, event: Event) -> None:
        if event.rows:
            self._add_rows(event.spec, event.raw, is_rejected=True)

    def on_error(self, event: Event) -> None:
        assert event.error
        rows = getattr(event.error.details, "raw", {}).get("rows")
        self._add_rows(event.spec, rows, is_rejected=False)

    def _add_rows(self, step: StepSpec, table: object, *, is_rejected: bool) -> None:
        if not isinstance(table, Table) or any(bad.table is table for bad in self._bad_rows):
            return
        if self._pc.secrets.in_sql:  # any value may be made from the secret, and so escape the mask
            _log.warning(f"the bad rows of '{step.name}' are not kept, since the run puts a secret into SQL")
            return
        try:
            head = collect_head(table, MAX_RESULT_ROWS)
        except PipelineError as error:
            _log.warning(f"the bad rows of '{step.name}' cannot be kept: {error}")
            return
        assert isinstance(head, TableHead)
        self._bad_rows.append(_BadRows(step, table, head, is_rejected))

    def save(self, folder: Path) -> None:
        """Save all that there is in the folder. A failure to do so is not the run's."""
        with suppress(OSError, pl.exceptions.PolarsError):
            found = {
                "messages": self.messages.masked(self._pc.secrets),
                "bad_rows": list(self._save_rows(folder)),
                "outputs": list(self._save_outputs(folder)),
            }
            if any(found.values()):
                folder.mkdir(exist_ok=True)
                (folder / ARTIFACTS_FILE).write_text(json.dumps(found))

    def _save_rows(self, folder: Path) -> Iterator[dict[str, Any]]:
        """Save one table for each step, however often it was called."""
        final, by_step = set(map(id, self._pc.rejected)), dict[tuple[str, str], list[TableHead]]()
        for bad in self._bad_rows:
            if id(bad.table) in final or not bad.is_rejected:
                title = f"{'Rejected by' if bad.is_rejected else 'Bad rows of'} {bad.step.job} › {bad.step.name}"
                by_step.setdefault((bad.step.id, title), []).append(bad.head)
        for number, ((_, title), heads) in enumerate(by_step.items()):
            whole = pl.concat([head.frame for head in heads], how="diagonal_relaxed")
            frame = mask_frame(whole.head(MAX_RESULT_ROWS), self._pc.secrets)
            folder.mkdir(exist_ok=True)
            frame.write_parquet(folder / bad_rows_file(number))
            totals = [head.total for head in heads if head.total is not None]
            rows = sum(totals) if len(totals) == len(heads) else None
            title = self._pc.secrets.mask(title)
            yield {"title": title, "rows": rows, "kept": frame.height, "columns": column_types(frame)}

    def _save_outputs(self, folder: Path) -> Iterator[dict[str, Any]]:
        """Copy each file, unless something has changed it since it was written. A folder becomes a ZIP archive."""
        room = MAX_OUTPUT_BYTES
        written = [output for output in self._written.items() if self._files.allows(output[0]) and output[0].exists()]
        for number, (path, (target, version)) in enumerate(written[:MAX_ARTIFACTS]):
            members = list(self._files.walk(path)) if path.is_dir() else [path]
            size = sum(member.stat().st_size for member in members)
            name = f"{path.name}.zip" if path.is_dir() else path.name
            if kept := size <= room:
                room -= size
                (copy := folder / output_folder(number) / name).parent.mkdir(parents=True)
                _zip(members, path, copy) if path.is_dir() else shutil.copyfile(path, copy)
            if changed := _version(path) != version:  # asked last, so that it covers the time of the copy
                shutil.rmtree(folder / output_folder(number), ignore_errors=True)
            found = {"target": target, "name": name, "size": size, "is_folder": path.is_dir()}
            yield found | {"kept": kept and not changed, "changed": changed}


def _version(path: Path) -> object:
    """Return a value that differs once the file is changed or replaced, or None for what is no file."""
    with suppress(OSError):
        if S_ISREG((status := path.stat()).st_mode):
            return FileStamp.of(status).of_content
    return None


def _zip(members: list[Path], top: Path, target: Path) -> None:
    with ZipFile(target, "w", strict_timestamps=False) as archive:
        for member in members:
            archive.write(member, member.relative_to(top))


_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|-?\d[\d.eE+-]*')


def mask_text(text: str, secrets: Secrets) -> str:
    """Mask the secrets in a text. If SQL was given one, any value may be made from it, so its fragments go too."""
    if secrets.in_sql:
        return secrets.mask_parts(text, is_data=True)
    for spelling in _longest_first(secrets):
        text = text.replace(spelling, MASK)
    return text


def mask_bytes(data: bytes, secrets: Secrets) -> bytes:
    if secrets.in_sql:
        return mask_text(data.decode(errors="surrogateescape"), secrets).encode(errors="surrogateescape")
    for spelling in _longest_first(secrets):
        data = data.replace(spelling.encode(errors="surrogateescape"), MASK.encode())
    return data


def to_masked_json(value: object, secrets: Secrets) -> str:
    def mask_token(match: re.Match[str]) -> str:
        text = json.loads(match[0]) if match[0].startswith('"') else match[0]
        return match[0] if (masked := mask_text(text, secrets)) == text else to_json(masked)

    return _TOKEN.sub(mask_token, to_json(value)) if secrets.spellings else to_json(value)


def mask_frame(frame: pl.DataFrame, secrets: Secrets) -> pl.DataFrame:
    if not secrets.spellings:
        return frame
    columns: dict[str, pl.Series] = {}
    for column in frame:
        name = mask_text(column.name, secrets)
        while name in columns:
            name += "*"
        if column.dtype.is_numeric() or column.dtype in (pl.Categorical, pl.Enum):
            texts = column.cast(pl.String)
            masked = _mask_texts(texts, secrets)
            # A few digits within a longer number are chance.
            is_secret = (masked == MASK) if column.dtype.is_numeric() else (masked != texts)
            columns[name] = masked.zip_with(is_secret, texts) if is_secret.any() else column
            continue
        columns[name] = column.to_frame("it").select(_mask_expression(pl.col("it"), column.dtype, secrets)).to_series()
    return pl.DataFrame(columns)


def _mask_expression(value: pl.Expr, dtype: Any, secrets: Secrets) -> pl.Expr:
    if dtype in (pl.String, pl.Categorical, pl.Enum):
        return value.cast(pl.String).map_batches(partial(_mask_texts, secrets=secrets), pl.String, is_elementwise=True)
    if dtype == pl.Binary:
        return value.map_elements(lambda data: mask_bytes(data, secrets), pl.Binary)
    if isinstance(dtype, pl.List | pl.Array):
        return value.cast(pl.List(dtype.inner)).list.eval(_mask_expression(pl.element(), dtype.inner, secrets))
    if isinstance(dtype, pl.Struct) and dtype.fields:
        fields = (
            _mask_expression(value.struct[index], field.dtype, secrets) for index, field in enumerate(dtype.fields)
        )
        names = (mask_text(field.name, secrets) for field in dtype.fields)
        return pl.when(value.is_not_null()).then(pl.struct(map(pl.Expr.alias, fields, names)))
    return value


def _mask_texts(texts: pl.Series, secrets: Secrets) -> pl.Series:
    signs = [*(spelling.lower() for spelling in secrets.spellings), *(secrets.fragments if secrets.in_sql else ())]
    found = texts.filter(texts.str.to_lowercase().str.contains_any(signs)).unique()
    return texts.replace(found, pl.Series([mask_text(text, secrets) for text in found], dtype=pl.String))


def _longest_first(secrets: Secrets) -> list[str]:
    return sorted(secrets.spellings, key=len, reverse=True)
