"""Keep what a run leaves beside its result: its messages, its bad and rejected rows, and the files that it wrote."""

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from stat import S_ISREG
from typing import Any
from zipfile import ZipFile

import polars as pl

from pipecfg.context import PipelineContext
from pipecfg.errors import PipelineError
from pipecfg.protocols import Table, current_step
from pipecfg.run.events import Event
from pipecfg.security.confinement.paths import real_path
from pipecfg.security.redaction import Secrets
from pipecfg.server.data_files import DataFiles
from pipecfg.server.masking import mask_frame
from pipecfg.server.result_files import TableHead, collect_head, column_types
from pipecfg.server.settings import MAX_ARTIFACTS, MAX_OUTPUT_BYTES, MAX_RESULT_ROWS
from pipecfg.server.tasks import ARTIFACTS_FILE, bad_rows_file, output_folder
from pipecfg.spec.model import StepSpec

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
            {"level": each.levelname.lower(), "text": secrets.mask(each.getMessage())[:4000]} for each in self._records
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
        if not isinstance(table, Table) or any(each.table is table for each in self._bad_rows):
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
        for each in self._bad_rows:
            if id(each.table) in final or not each.is_rejected:
                title = f"{'Rejected by' if each.is_rejected else 'Bad rows of'} {each.step.job} › {each.step.name}"
                by_step.setdefault((each.step.id, title), []).append(each.head)
        for number, ((_, title), heads) in enumerate(by_step.items()):
            whole = pl.concat([each.frame for each in heads], how="diagonal_relaxed")
            frame = mask_frame(whole.head(MAX_RESULT_ROWS), self._pc.secrets)
            folder.mkdir(exist_ok=True)
            frame.write_parquet(folder / bad_rows_file(number))
            totals = [each.total for each in heads if each.total is not None]
            rows = sum(totals) if len(totals) == len(heads) else None
            title = self._pc.secrets.mask(title)
            yield {"title": title, "rows": rows, "kept": frame.height, "columns": column_types(frame)}

    def _save_outputs(self, folder: Path) -> Iterator[dict[str, Any]]:
        """Copy each file, unless something has changed it since it was written. A folder becomes a ZIP archive."""
        room = MAX_OUTPUT_BYTES
        written = [each for each in self._written.items() if self._files.allows(each[0]) and each[0].exists()]
        for number, (path, (target, version)) in enumerate(written[:MAX_ARTIFACTS]):
            members = list(self._files.walk(path)) if path.is_dir() else [path]
            size = sum(each.stat().st_size for each in members)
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
            return status.st_ino, status.st_size, status.st_mtime_ns
    return None


def _zip(members: list[Path], top: Path, target: Path) -> None:
    with ZipFile(target, "w", strict_timestamps=False) as archive:
        for member in members:
            archive.write(member, member.relative_to(top))
