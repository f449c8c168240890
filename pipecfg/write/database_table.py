"""A database's table as the planner's target: it describes itself, and applies a change."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import polars as pl
from sqlalchemy import ColumnElement, false, or_, select

from pipecfg.column import BOOLEAN, EMPTY, TEXT, TIMESTAMP, TIMESTAMPTZ, Columns, find_column, only, zone_of
from pipecfg.databases.column_types import WIDER_TYPES, ColumnType, canonical_type, cast_for_column
from pipecfg.databases.marks import Marks
from pipecfg.databases.read import fetch, restricted
from pipecfg.databases.statements import StagedRows
from pipecfg.databases.writable import Writable, table_clause
from pipecfg.errors import DataError, UnknownColumn, UsageError
from pipecfg.formats.options import Condition
from pipecfg.protocols import Sql, report
from pipecfg.storage.files import batch_rows
from pipecfg.tables.source_sink import Source
from pipecfg.write.change import Change, Effect
from pipecfg.write.columns import is_untyped
from pipecfg.write.description import Selection, TargetTable, cast_exactly, is_empty

_POSITION = "pipecfg_position"
_KEEPS_SPELLING = re.compile(r"\w*text|varchar|character varying|json", re.IGNORECASE)


class DatabaseTable(TargetTable):
    """A table within a transaction that has locked it, for a write with this `effect` and with its `own` columns."""

    updates_rows = True

    def __init__(self, database: Writable, name: str, label: str, effect: Effect, own: Columns) -> None:
        self.label, self._database, self._name, self._effect = label, database, name, effect
        self._quoted, exists = database.find_table(name)
        self._zoned = {column.casefold() for column, dtype in own.items() if zone_of(dtype)}
        self._declare(database.column_types(self._quoted) if exists else {})
        self.columns = self._declared | self._to_be_typed(own) if exists else None

    def _declare(self, columns: dict[str, ColumnType]) -> None:
        self._declared, self._table = columns, table_clause(self._quoted, columns)
        for name, column in columns.items():  # SQLite keeps times with a zone in any column
            if column.dtype == TIMESTAMP and name.casefold() in self._zoned:
                values = self._table.c[name]
                first = self._database.run(select(values).where(values.is_not(None)).limit(1)).scalar()
                if isinstance(first, str) and re.search(r":\d\d[.\d]*(Z|[-+][\d:]+)$", first):
                    columns[name] = replace(column, dtype=TIMESTAMPTZ)

    def _to_be_typed(self, own: Columns) -> dict[str, ColumnType]:
        """Describe the columns that have had neither a type nor a value, and for which the rows have a type."""
        typed = {name.casefold() for name, dtype in own.items() if not is_untyped(dtype)}
        waiting = [name for name, column in self._declared.items() if column.untyped and name.casefold() in typed]
        values = {name: select(self._table.c[name]).where(self._table.c[name].is_not(None)) for name in waiting}
        return {
            name: replace(self._declared[name], dtype=EMPTY)
            for name in waiting
            if not self._database.run(values[name].limit(1)).first()
        }

    def caster(self, name: str, column: ColumnType) -> Callable[[pl.Series], pl.Series]:
        return partial(_cast, name, column)

    def can_widen(self, name: str, dtype: pl.DataType) -> bool:
        old = (self.columns or {})[name]
        if old.name == "money" or not self._database.can_alter(self._quoted):
            return False
        if old.dtype and (old.dtype.is_integer() or old.dtype.is_decimal()) and not dtype.is_integer():
            values = self._fetch([name])
            return self._holds(ColumnType(dtype=dtype), values.scan(), name)
        return True

    def old_rows(self, names: Sequence[str], selection: Selection) -> pl.DataFrame:
        keys, declared = selection.values, self._declared
        # A key that needs a new or a wider column cannot be looked up in the old one.
        is_usable = all(name in declared and self._holds(declared[name], keys.lazy(), name) for name in keys.columns)
        if selection.others or not is_usable:
            rows = self._fetch(names).collect()
        else:
            with self._staged(keys.lazy()) as staged:
                rows = self._fetch(names, or_(false(), *staged.equal_conditions())).collect()
        return rows if rows.height else pl.DataFrame(schema=dict.fromkeys(names, EMPTY))

    def as_stored(self, rows: pl.DataFrame, columns: Mapping[str, ColumnType]) -> pl.DataFrame:
        """For a history, which compares in pipecfg, ask how the database spells values such as a UUID."""
        stored = super().as_stored(rows, columns)
        if not self._effect.keeps_versions:  # a time in a text column is still to be looked up by its value
            is_time = {
                values.name: values.dtype.is_temporal() and columns[values.name].dtype == TEXT for values in rows
            }
            return pl.DataFrame([(rows if is_time[name] else stored)[name] for name in rows.columns])
        respelt = {
            name: old
            for name in rows.columns
            if (old := self._declared.get(name)) and old == columns[name]
            if old.dtype in (None, TEXT) and not _KEEPS_SPELLING.match(old.name)
        }
        if not respelt:
            return stored
        numbered = only(stored.lazy(), list(respelt)).with_columns(pl.int_range(pl.len()).alias(_POSITION))
        with self._database.staging(self._quoted, list(respelt), column_batches(numbered), _POSITION) as staging:
            table = table_clause(staging, [*respelt, _POSITION])
            query = select(*(table.c[name] for name in respelt)).order_by(table.c[_POSITION])
            spelt = fetch(self._database, self.label, Sql((self._database.spell(query),)), respelt).collect()
        return pl.DataFrame([spelt[values.name] if values.name in respelt else values for values in stored])

    def _fetch(self, names: Sequence[str], *conditions: ColumnElement[bool]) -> Source:
        query = self._database.spell(select(*(self._table.c[name] for name in names)).where(*conditions))
        return fetch(self._database, self.label, Sql((query,)), {name: self._declared[name] for name in names})

    def _holds(self, column: ColumnType, rows: pl.LazyFrame, name: str) -> bool:
        try:
            for (values,) in column_batches(only(rows, [name])):
                _cast(name, column, values)
        except DataError:
            return False
        return True

    def apply(self, change: Change, *, indexed: Sequence[str] = (), keeps_marks: bool = False) -> None:
        """Make a change. A table that it creates gets an index on the `indexed` columns, and an id for its marks."""
        database, is_new = self._database, self.columns is None
        self._change_columns(change)
        if is_new and keeps_marks:
            Marks(database, self._name).identify()
        if is_new and indexed:
            database.create_index(self._quoted, indexed)
        if change.delete:
            self._delete(change.delete)
        if change.update is not None:
            with self._staged(change.update.lazy(), change.key) as staged:
                staged.update(change.key)
                if missed := staged.any_key(change.key):
                    raise DataError(f"{self.label} spells the row ({missed}) in another way, so it cannot be updated")
        names = change.insert.collect_schema().names()
        if names and not is_empty(change.insert):
            self._insert(change.insert, () if is_new or self._effect.keeps_versions else change.key)
            database.advance_sequences(self._quoted, names)

    def _change_columns(self, change: Change) -> None:
        database, table, columns = self._database, self._quoted, change.columns
        if self.columns is None:
            if not columns.added:
                raise DataError(f"{self.label} cannot be created from rows that have no columns")
            Marks(database, self._name).forget()
            database.create_table(table, self._sql_types(columns.added), change.key)
        else:
            database.add_columns(table, self._sql_types(columns.added))
        if columns.widened:
            database.widen_columns(table, self._sql_types(columns.widened))
        self._note_untyped(columns.added)
        if self.columns is None or columns.added or columns.widened:
            self._declare(database.column_types(table))

    def _sql_types(self, columns: Columns) -> dict[str, str]:
        return {
            name: self._database.sql_type(name, EMPTY if is_untyped(dtype) else dtype)
            for name, dtype in columns.items()
        }

    def _note_untyped(self, added: Columns) -> None:
        self._database.note_untyped(self._quoted, [name for name, dtype in added.items() if is_untyped(dtype)])

    def _delete(self, selection: Selection) -> None:
        if selection.where:
            self._delete_where(selection.where)
            return
        with self._staged(selection.values.lazy()) as staged:
            if self._effect.by_key:
                staged.delete(others=selection.others)
            else:
                self._delete_partitions(staged)

    def _delete_partitions(self, staged: StagedRows) -> None:
        for condition in staged.equal_conditions():
            self._database.delete_rows(self._table, condition)

    def _delete_where(self, where: Condition) -> None:
        """Delete the rows for which a condition in pipecfg's SQL is true, by their values in its columns."""
        database, declared = self._database, self._declared
        try:
            names = list(dict.fromkeys(find_column(name, declared) for name in where.names)) or list(declared)[:1]
        except UnknownColumn as error:
            raise DataError(f"'where' uses the column '{error.near}', which {self.label} lacks") from None
        conditions = []
        with suppress(UsageError):  # a column's type may follow from its values
            conditions.append(where.bind({name: canonical_type(declared[name].dtype or TEXT) for name in names}))
        query = Sql((database.spell(select(*(self._table.c[name] for name in names))),))
        values = fetch(database, self.label, restricted(database, query, conditions, declared)).collect()
        if not values.height or not (old := where.filter(values)).height:
            return
        with self._staged(old.unique().lazy()) as staged:
            if staged.count_equal() != old.height:
                raise DataError(
                    "the database compares the columns of 'where' in another way than pipecfg, as with a collation "
                    "that ignores case; make it true for all spellings, or delete the rows with `execute`"
                )
            self._delete_partitions(staged)

    def _insert(self, rows: pl.LazyFrame, key: Sequence[str]) -> None:
        """Add the rows. One whose `key` the table has updates that row instead."""
        names = rows.collect_schema().names()
        uniques = self._database.keys_unique_by_spelling(self._quoted) if self.columns is not None else []
        uniques = [unique for unique in uniques if set(unique) <= set(names) and set(unique) != set(key)]
        if not (key or uniques):
            self._database.bulk_insert(self._quoted, names, self._batches(rows))
            return
        with self._staged(rows, key) as staged:
            is_collated = any(self._declared[name].dtype in (None, TEXT) for name in key)
            if is_collated and (repeated := staged.repeated_key(key)):
                raise DataError(f"the key is repeated in the new rows ({repeated}), as {self.label} compares them")
            if key:
                staged.update(key)
            for unique in uniques:
                if taken := staged.taken_key(unique):
                    raise DataError(f"{self.label} has the unique key ({taken}) already")
            staged.insert()

    @contextmanager
    def _staged(self, rows: pl.LazyFrame, key: Sequence[str] = ()) -> Iterator[StagedRows]:
        """Stage rows that are to be matched by their `key`, or else by all their columns."""
        dtypes = dict(rows.collect_schema())
        for name in dtypes:
            if (declared := self._declared[name].dtype) and declared.is_temporal():
                dtypes[name] = declared
        names = list(dtypes)
        with self._database.staging(self._quoted, names, self._batches(rows), key=key or names) as staging:
            yield StagedRows(self._database, self._table, table_clause(staging, dtypes), dtypes)

    def _batches(self, rows: pl.LazyFrame) -> Iterator[list[pl.Series]]:
        names = rows.collect_schema().names()
        for batch in column_batches(rows):
            yield [_cast(name, self._declared[name], values) for name, values in zip(names, batch, strict=True)]

    def clear_for(self, rows: pl.LazyFrame) -> None:
        """Delete all rows, and alter the columns that do not suit these. The others keep their names and places."""
        own, declared = dict(rows.collect_schema()), self._declared
        if not (own and self._database.can_alter(self._quoted)):
            self._database.delete_rows(self._table)
            return
        sources = names_in_table(list(own), list(declared))
        kept = [name for name, old in declared.items() if name in sources or old.has_default or old.generated]
        unsuited = self._unsuited(rows, {name: sources[name] for name in kept if name in sources})
        unchanged = [name for name in kept if name not in unsuited]
        changed = {name: own[source] for name, source in sources.items() if name in unsuited or name not in declared}
        dropped = [f"'{name}'" for name in declared if name not in sources and name not in kept]
        if not ((changed or dropped) and self._database.commits_definitions):
            self._database.delete_rows(self._table)
        if dropped:
            lost = f"the new rows lack {', '.join(dropped)}, which {self._quoted} loses"
            report(f"{lost}, with any index or constraint on it")
        if changed or dropped:
            types = {name: declared[name].name for name in kept} | self._sql_types(changed)
            self._database.alter_columns(self._quoted, types, unchanged)
            self._note_untyped(changed)

    def _unsuited(self, rows: pl.LazyFrame, sources: Mapping[str, str]) -> set[str]:
        """Return those of these columns that are not of the same kind as their new values, or do not hold them all."""
        own, declared = rows.collect_schema(), self._declared
        # The planner refuses a generated column, and gives an untyped one a type, but only once the rows are deleted.
        typed = [name for name, source in sources.items() if not (declared[name].generated or is_untyped(own[source]))]
        found = {name for name in typed if declared[name].untyped and self._database.commits_definitions}
        names = [name for name in typed if not declared[name].untyped]
        for batch in column_batches(only(rows, [sources[name] for name in names])) if names else ():
            for name, values in zip(names, batch, strict=True):
                if name not in found and not _suits(name, declared[name], values):
                    found.add(name)
        return found


def _suits(name: str, column: ColumnType, values: pl.Series) -> bool:
    new, old = canonical_type(values.dtype), column.dtype and canonical_type(column.dtype)
    if old is None:  # `numeric`, an array, or in SQLite no type at all
        same_kind = new == TEXT or (isinstance(new, pl.List | pl.Array) if column.item else new.is_numeric())
    else:
        same_kind = (
            old in (new, *WIDER_TYPES.get(new, ()))
            or (old.is_numeric() and new.is_numeric())
            or (new.is_nested() and column.is_json)
            or (new, column.name) in ((BOOLEAN, "tinyint(1)"), (pl.Time, "time(6)"))  # as MySQL has them
            or (new == TEXT and (old.is_temporal() or old.is_decimal()))
        )
    if not same_kind and values.count():
        return False
    try:
        _cast(name, column, values)
    except DataError:
        return False
    return True


def _cast(name: str, column: ColumnType, values: pl.Series) -> pl.Series:
    if column.dtype and not column.name:  # the type that a column is to get
        column = replace(column, dtype=canonical_type(column.dtype))
    if values.dtype == pl.Struct({}) and not column.is_json:
        values = pl.repeat(None, len(values), eager=True).alias(values.name)
    if column.dtype and column.dtype.is_nested():
        return cast_exactly("the database", name, column.dtype, values).alias(values.name)
    return cast_for_column(name, values, column)


def names_in_table(own: Sequence[str], old: Sequence[str]) -> dict[str, str]:
    """Return each of the rows' columns by the name that it will have in the table."""
    spelled, known = {name: name for name in own}, set(old)
    for name in (name for name in own if name not in known):
        with suppress(UsageError):
            if (found := find_column(name, old)) not in spelled.values():
                spelled[name] = found
    return {column: name for name, column in spelled.items()}


def column_batches(rows: pl.LazyFrame) -> Iterator[list[pl.Series]]:
    """Yield the columns of each slice of the rows, named by their position."""
    for batch in rows.collect_batches(chunk_size=batch_rows(len(rows.collect_schema()))):
        if batch.height:
            yield [values.alias(str(index)) for index, values in enumerate(batch)]
