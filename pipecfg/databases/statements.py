"""The statements that match rows in a temporary table with those of a target, in any dialect."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from sqlalchemy import (
    ColumnElement,
    Select,
    TableClause,
    and_,
    delete,
    false,
    func,
    literal_column,
    or_,
    select,
    tuple_,
    union_all,
)

from pipecfg.column import Columns
from pipecfg.databases.writable import Writable
from pipecfg.errors import DataError


@dataclass(frozen=True)
class StagedRows:
    """Rows in a temporary table, whose columns are typed like the target's. `dtypes` says what each is compared as."""

    database: Writable
    target: TableClause
    rows: TableClause
    dtypes: Columns

    def repeated_key(self, key: Sequence[str]) -> str | None:
        """Describe a key that two of the rows share, as the target compares them."""
        # The first half has no rows, and lends the target's collations to the second.
        halves = (_select(self.target, key).where(false()), _select(self.rows, key))
        keys = union_all(*halves).subquery("fresh").c
        return self._first(select(*keys).group_by(*keys).having(func.count() > literal_column("1")))

    def taken_key(self, key: Sequence[str]) -> str | None:
        """Describe a key of the rows that the target has too."""
        return self._first(_select(self.rows, key).where(self._same(key)))

    def any_key(self, key: Sequence[str]) -> str | None:
        return self._first(_select(self.rows, key))

    def update(self, key: Sequence[str]) -> None:
        """Update the target's rows that have a staged row's key, and leave staged only the other rows.

        `on conflict` is not used, since it would need a unique index.
        """
        same = self._same(key)
        if others := [name for name in self.dtypes if name not in key]:
            self.database.update_from(self.target, self.rows, others, same)
        if self.database.indexes_staging:  # MySQL opens a temporary table only once in a statement
            self.database.run(delete(self.rows).where(same))
            return
        matched = _select(self.rows, key).where(same).correlate(None)
        self.database.run(delete(self.rows).where(tuple_(*(self.rows.c[name] for name in key)).in_(matched)))

    def insert(self) -> None:
        names = list(self.dtypes)
        self.database.insert_from(self.target.name, names, self.database.spell(_select(self.rows, names)))

    def delete(self, *, others: bool) -> None:
        """Delete the target's rows that equal a staged row, or else the others, with whatever cascades."""
        for doomed in self._unequal_conditions() if others else self.equal_conditions():
            self.database.run(delete(self.target).where(doomed))
            if kept := self._first(_select(self.target, self.dtypes).where(doomed)):
                raise DataError(f"a trigger or a policy keeps the row ({kept}) from being deleted")

    def _unequal_conditions(self) -> Iterator[ColumnElement[bool]]:
        """Yield conditions that together find the target's rows that equal none of the staged, which have no nulls.

        Without an index an outer join is used, since `not exists` may make a database compare each pair of rows.
        """
        if self.database.indexes_staging:
            yield ~select(self.rows.c[0]).where(self._same(self.dtypes)).correlate(self.target).exists()
            return
        key = [self.target.c[name] for name in self.dtypes]
        pairs = self.target.outerjoin(self.rows, self._same(self.dtypes))
        yield tuple_(*key).in_(select(*key).select_from(pairs).where(self.rows.c[0].is_(None)).correlate(None))
        yield or_(*(column.is_(None) for column in key))

    def count_equal(self) -> int:
        """Return how many of the target's rows equal a staged row."""
        counts = (select(func.count()).select_from(self.target).where(equal) for equal in self.equal_conditions())
        return sum(self.database.run(count).scalar_one() for count in counts)

    def equal_conditions(self) -> Iterator[ColumnElement[bool]]:
        """Yield conditions that together find the target's rows that equal a staged row. A null equals a null.

        There is one for each set of columns that are null, so that an index serves each.
        """
        patterns = select(*(self.rows.c[name].is_(None) for name in self.dtypes)).distinct()
        for are_null in self.database.run(patterns).all():
            nulls = [name for name, is_null in zip(self.dtypes, are_null, strict=True) if is_null]
            rows = select(self.rows).where(*(self.rows.c[name].is_(None) for name in nulls)).subquery("fresh")
            conditions: list[ColumnElement[bool]] = [self.target.c[name].is_(None) for name in nulls]
            if filled := {name: dtype for name, dtype in self.dtypes.items() if name not in nulls}:
                conditions.append(self.database.is_among(self.target, rows if nulls else self.rows, filled))
            yield and_(*conditions)

    def _same(self, key: Iterable[str]) -> ColumnElement[bool]:
        return self.database.has_same_key(self.target, self.rows, {name: self.dtypes[name] for name in key})

    def _first(self, query: Select) -> str | None:  # type: ignore[type-arg]
        row = self.database.run(query.limit(1)).first()
        names = (column.name for column in query.selected_columns)
        return ", ".join(f"{name} = {value}" for name, value in zip(names, row, strict=True)) if row else None


def _select(table: TableClause, names: Iterable[str]) -> Select:  # type: ignore[type-arg]
    return select(*(table.c[name] for name in names))
