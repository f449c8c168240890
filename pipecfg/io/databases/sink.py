"""The sink for a database table, which commits all its rows in one transaction."""

from functools import partial
from numbers import Number
from pathlib import Path

import polars as pl

from pipecfg.errors import DataError, UsageError
from pipecfg.io.atomic.changes import claim_rows
from pipecfg.io.conditions import Condition
from pipecfg.io.databases import receipts
from pipecfg.io.databases.batches import only_columns
from pipecfg.io.databases.connection import database_label, require_writable
from pipecfg.io.databases.database import Writable
from pipecfg.io.databases.staged_rows import (
    format_key,
)
from pipecfg.io.databases.table_columns import match_columns
from pipecfg.io.databases.write import DELETED, write_rows
from pipecfg.io.loop_writes import LoopItem
from pipecfg.io.spool import Spool
from pipecfg.io.write_options import WriteOptions
from pipecfg.protocols import Receipt
from pipecfg.tables.columns import TEXT, Columns
from pipecfg.tables.plan import Plan, Select
from pipecfg.tables.source_sink import Sink
from pipecfg.tables.table import LazyTable
from pipecfg.tables.written import respelt_cell


class DatabaseSink(Sink):
    """Stages its `rows` in a temporary file, and writes them to the table at `commit`."""

    gives_proof = True

    def __init__(self, url: str, folder: Path, table: str, options: WriteOptions, rows: LazyTable) -> None:
        require_writable(url, "database")
        if not table or "\0" in table:
            raise UsageError("the table needs a name", "table")
        self.url, self.folder, self.table, self.options = url, folder, table, options
        self.label = f"table {table} in {database_label(url)}"
        self._input = self.rows = rows
        self._item = LoopItem()
        if options.delete_when and (rows.columns or not rows.open):
            self.rows = rows.then(partial(_flag_deletions, options.delete_when))
        self._spool: Spool | None = None

    def stage(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        self._spool = Spool()
        return rows.sink_ipc(self._spool.folder / "rows.arrow", lazy=True)

    def commit(self, staged: pl.DataFrame) -> None:
        assert self._spool
        rows = pl.scan_ipc(self._spool.folder / "rows.arrow", glob=False)

        def change(database: Writable) -> None:
            if self.options.mode == "replace_partitions" and self.options.key and self._item.is_in_loop:
                self._claim_partitions(rows, database.find_table(self.table)[0])
            if self.options.where:
                place = (self.folder, database_label(self.url), database.find_table(self.table)[0].casefold())
                claim_rows(self._item, place, self.label, rows, self.options.where)
            written = write_rows(database, rows, self.table, self.options)
            # The plan's types remember a file's spellings.
            planned = {name: dtype for name, dtype in self._input.columns.items() if name in written}
            _refuse_respelling(database, self.table, planned)

        receipts.commit(self.url, self.folder, self.table, self.receipt, change)

    def _claim_partitions(self, rows: pl.LazyFrame, target: str) -> None:
        """Raise if another item of the loop has replaced one of the rows' partitions."""
        partitions = only_columns(rows, self.options.key).unique().collect()
        for values in partitions.iter_rows():
            partition = frozenset(zip(map(str.casefold, partitions.columns), map(_comparable, values), strict=True))
            self._item.claim(
                (self.folder, database_label(self.url), target.casefold(), partition),
                f"the partition ({format_key(partitions.columns, values)}) of {self.label}",
                "use `mode: append`, or write once after the loop",
            )

    def was_committed(self, receipt: Receipt) -> bool | None:
        return receipts.was_committed(self.url, self.folder, self.table, receipt, receipt.earlier_proof or "")

    def discard(self) -> None:
        if self._spool:
            self._spool.remove()
        self._spool = None


def _comparable(value: object) -> object:
    """Return a partition's value so that a date equals its text, as it does once they are in one column."""
    return value if value is None or isinstance(value, Number) else str(value)


def _flag_deletions(condition: Condition, plan: Plan) -> Plan:
    return Select(plan, plan.kept() | {DELETED: condition.is_true(plan.columns)})


def _refuse_respelling(database: Writable, table: str, columns: Columns) -> None:
    """Fail the transaction if a guessed float, such as the code 1.10, has gone into a text column as 1.1."""
    if not any(dtype.is_float() for dtype in columns.values()):
        return
    existing = database.column_types(database.find_table(table)[0])
    for name, column in match_columns(columns, existing, table).items():
        if existing[column].dtype == TEXT and (cell := respelt_cell(columns[name])):
            raise DataError(
                f"'{name}' was read as a float, so {cell} would be respelt in the text column of '{table}'; "
                f"set `types: {{{name}: text}}` in `read`"
            )
