"""The worker's actions that open a data file: its sheets or tables, and its first rows."""

import codecs
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pipecfg.context import PipelineContext
from pipecfg.databases.database import transaction
from pipecfg.databases.snapshot import find_tables
from pipecfg.errors import DataError, NotFound, PipelineError, UsageError
from pipecfg.formats.excel.cells import Workbook
from pipecfg.formats.excel.choice import open_excel
from pipecfg.formats.excel.reader import open_workbook
from pipecfg.formats.listing import find_local_files, hold_files, unpack_files
from pipecfg.formats.options import ReadOptions
from pipecfg.formats.registry import EXCEL, format_by_suffix, suffix_of
from pipecfg.run.runner import Keep
from pipecfg.security.confinement import guard
from pipecfg.server.artifacts import Messages, collect_head, head_fields
from pipecfg.server.settings import PREVIEW_BYTES, PREVIEW_ROWS, Task
from pipecfg.server.task_context import config_for_call, task_confinement
from pipecfg.storage.files import File
from pipecfg.views.starter import starter_text

_DATABASES = {"sqlite": rb"SQLite format 3\0", "duckdb": rb".{8}DUCK..\0"}


def parts(pc: PipelineContext, task: Task) -> dict[str, Any]:
    """Return a workbook's sheets or a database's tables, with the one to show first."""
    name, folder = task.file, pc.config.folder
    sheets, tables, first = list[str](), list[str](), None
    with task_confinement(pc, task):
        if url := _database_url(name, folder):
            with transaction(url, folder, writes=False) as database, suppress(NotFound):
                tables = list(map(str, find_tables(database, ["*", "*.*"], url)))
            first = next(iter(tables), None)
        elif format_by_suffix(name) is EXCEL:
            files = hold_files(find_local_files(name, guard().read(name, folder), None))
            if book := open_workbook(file := unpack_files(name, files, None)[0]):
                sheets = list(book.names)
                first = _first_table_sheet(file, book) if len(sheets) > 1 and not task.arguments["sheet"] else None
    return {"sheets": sheets, "tables": tables, "first": first}


def _first_table_sheet(file: File, book: Workbook) -> str | None:
    """Return the sheet that `read` takes unasked, or the one after it if `read` takes that for a cover."""
    filled = (name for name in book.names if book.is_visible(name) and book.cells(name).listed.height)
    first = next(filled, None)
    try:
        with suppress(DataError):  # it is shown with the sheet
            open_excel(file.label, [file], ReadOptions())
    except UsageError:
        return next(filled, first)
    return first


def sample(pc: PipelineContext, task: Task) -> dict[str, Any]:
    """Return the first rows of a file, with a first pipeline for it. What is no table comes as text, or as None."""
    name, folder, sheet, table = task.file, pc.config.folder, task.arguments["sheet"], task.arguments["table"]
    with task_confinement(pc, task):
        head = _head(name, folder)
        if (url := _database_url(name, folder)) and table is None:
            raise PipelineError(f"{name} is a database: choose one of its tables, if it has any")
        if url:
            with transaction(url, folder, writes=False) as database:
                query = f"select * from {database.find_table(str(table))[0]} limit {PREVIEW_ROWS + 1}"
    if url:
        return _rows(pc, task, {"database": url, "query": query}, {"database": url, "table": table})
    arguments = {"path": name} | ({} if sheet is None else {"sheet": sheet})
    format = format_by_suffix(name)
    is_table = format is not None and suffix_of(name) not in format.generic_suffixes
    try:
        fields = _rows(pc, task, arguments, arguments)
    except PipelineError:
        if is_table:
            raise
    else:
        if is_table or (len(fields["names"]) > 1 and fields["rows"] != "[]"):
            return fields | {"sheets": parts(pc, replace(task, arguments={"sheet": "*"}))["sheets"]}
    return {"text": _as_text(head), "truncated": len(head) == PREVIEW_BYTES}


def _rows(pc: PipelineContext, task: Task, read: Mapping[str, object], source: Mapping[str, Any]) -> dict[str, Any]:
    """Return the first rows that `read` gives with these arguments, and a pipeline that reads the `source`."""
    pc.config = config_for_call("read", replace(task, arguments=read))
    pc.keep, messages = Keep(every_result=False, rows_of_last=PREVIEW_ROWS + 1), Messages()
    with task_confinement(pc, task), messages.collecting():
        pc.execute()
        fields = head_fields(collect_head(pc.last_result, PREVIEW_ROWS), pc.secrets)
        starter = starter_text(source, pc.last_result)
    return fields | {"messages": messages.masked(pc.secrets), "starter": starter}


def _head(name: str, folder: Path) -> bytes:
    with (guard().read(name, folder) / name).open("rb") as file:
        return file.read(PREVIEW_BYTES)


def _database_url(name: str, folder: Path) -> str | None:
    """Return the URL of a SQLite or DuckDB file. Both go by many suffixes, so it is told by how it begins."""
    head = _head(name, folder)
    return next((f"{kind}:///{name}" for kind, start in _DATABASES.items() if re.match(start, head, re.DOTALL)), None)


def _as_text(head: bytes) -> str | None:
    if b"\0" in head or head.startswith(b"%PDF"):
        return None
    return codecs.getincrementaldecoder("utf-8-sig")("replace").decode(head)  # which drops half a character at the end
