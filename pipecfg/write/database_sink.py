"""Writes rows to a database's table, all in one transaction."""

from dataclasses import replace
from numbers import Number
from pathlib import Path

import polars as pl

from pipecfg.column import Columns, only
from pipecfg.databases.commit_tokens import Destination
from pipecfg.databases.database import database_label
from pipecfg.databases.writable import Writable, require_writable
from pipecfg.errors import UsageError
from pipecfg.formats.options import WriteOptions
from pipecfg.protocols import CommitToken
from pipecfg.storage.files import Spool, scan_spooled
from pipecfg.storage.locations import LoopItem
from pipecfg.tables.source_sink import Sink
from pipecfg.tables.table import LazyTable
from pipecfg.write.change import Change, Effect, claim_rows, effect_of, has_nothing_to_add, plan_change
from pipecfg.write.columns import is_untyped
from pipecfg.write.database_table import DatabaseTable
from pipecfg.write.description import format_key


class DatabaseSink(Sink):
    """Stages its `rows` in a temporary file, and writes them to the table at `commit`."""

    uses_commit_token = True

    def __init__(self, url: str, folder: Path, table: str, options: WriteOptions, rows: LazyTable) -> None:
        require_writable(url, "database")
        if not table or "\0" in table:
            raise UsageError("the table needs a name", "table")
        self.table, self.options, self.rows = table, options, rows
        self.label = f"table {table} in {database_label(url)}"
        self._destination = Destination(url, folder, table)
        self._item = LoopItem()
        self._spool: Spool | None = None

    def stage(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        self._spool = Spool()
        return rows.sink_ipc(self._spool.folder / "rows.arrow", lazy=True)

    def commit(self, staged: pl.DataFrame) -> None:
        self._destination.commit(self._write, self.moves, self.commit_token)

    def was_committed(self, commit_token: CommitToken) -> bool | None:
        return self._destination.was_committed(commit_token.id, commit_token.earlier_value or "")

    def discard(self) -> None:
        if self._spool:
            self._spool.remove()
        self._spool = None

    def _write(self, database: Writable) -> None:
        assert self._spool
        rows, effect = scan_spooled(self._spool.folder / "rows.arrow"), effect_of(self.options)
        quoted, _ = database.find_table(self.table)
        self._claim(rows, quoted)
        database.lock_table(quoted)
        if effect.must_be_new or effect.appends or effect.by_key:
            table, change = self._plan(database, rows, self.options)
            if not change.columns.widened:
                self._apply(table, change, rows)
                return
        with database.replacing(quoted):  # which may begin the transaction anew
            self._change(database, rows)

    def _change(self, database: Writable, rows: pl.LazyFrame) -> None:
        table, change = self._plan(database, rows, self.options)
        if change.replaces_all and table.columns is not None:
            table.clear_for(rows)
            table, change = self._plan(database, rows, WriteOptions(mode="append"))
        self._apply(table, change, rows)

    def _target(self, database: Writable, effect: Effect, own: Columns) -> DatabaseTable:
        return DatabaseTable(database, self.table, self.label, effect, own)

    def _plan(self, database: Writable, rows: pl.LazyFrame, options: WriteOptions) -> tuple[DatabaseTable, Change]:
        own = rows.collect_schema()
        for name, dtype in own.items():
            if not is_untyped(dtype):
                database.sql_type(name, dtype)  # for its error
        table = self._target(database, effect_of(options), own)
        return table, plan_change(rows, table, options, self.rows.columns)

    def _apply(self, table: DatabaseTable, change: Change, rows: pl.LazyFrame) -> None:
        assert self._spool
        if table.columns is None and has_nothing_to_add(rows, self.options):
            return
        if self.options.delete_when or None in change.columns.sources.values():  # or each slice would compute them all
            change.insert.sink_ipc(self._spool.folder / "new.arrow")
            change = replace(change, insert=scan_spooled(self._spool.folder / "new.arrow"))
        # Without an index, each later batch of a load would scan the table for its partitions.
        table.apply(change, indexed=self.options.partition_by if self.moves else (), keeps_marks=bool(self.moves))

    def _claim(self, rows: pl.LazyFrame, quoted: str) -> None:
        """Raise if another item of the loop has replaced some of the rows that this one replaces."""
        place = (self._destination.folder, database_label(self._destination.url), quoted.casefold())
        if self.options.where:
            claim_rows(self._item, place, self.label, rows, self.options.where)
        if not (self.options.partition_by and self._item.is_in_loop):
            return
        partitions = only(rows, self.options.partition_by).unique().collect()
        for row in partitions.iter_slices(1):
            partition = frozenset((values.name.casefold(), _comparable(values[0])) for values in row)
            advice = "use `mode: append`, or write once after the loop"
            self._item.claim((*place, partition), f"the partition ({format_key(row)}) of {self.label}", advice)


def _comparable(value: object) -> object:
    """Return a partition's value so that a date equals its text, as it does once they are in one column."""
    return value if value is None or isinstance(value, Number) else str(value)
