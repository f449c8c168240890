"""The planner's part for columns: where each of the rows' columns goes, and what is added or widened."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, partial

import polars as pl

from pipecfg.column import (
    DATE,
    EMPTY,
    FLOAT,
    INTEGER,
    MAX_DIGITS,
    TEXT,
    TIMESTAMP,
    Columns,
    common_type,
    find_column,
    only,
    respelt_cell,
    zone_of,
)
from pipecfg.databases.column_types import ColumnType
from pipecfg.errors import DataError, UnknownColumn, UsageError
from pipecfg.formats.options import Condition, WriteOptions
from pipecfg.formats.widening import parts_of, usual_type, without_empty_records
from pipecfg.write.description import TargetTable

VALUES_AT_ONCE = 500_000
# Calls a function with all the new values of a column, some at a time, wherever they are.
TryValues = Callable[[str, Callable[[pl.Series], object]], object]
_TryColumn = Callable[[Callable[[pl.Series], object]], object]


@dataclass(frozen=True)
class ColumnChange:
    """What a write does with columns. All names are the target's, apart from the values of `sources`."""

    sources: dict[str, str | None] = field(default_factory=dict)  # of the written columns; None writes nulls
    added: dict[str, pl.DataType] = field(default_factory=dict)  # all, if the table is new
    widened: dict[str, pl.DataType] = field(default_factory=dict)
    after: dict[str, ColumnType] = field(default_factory=dict)  # all that the table then has
    kept: list[str] = field(default_factory=list)  # those that the rows lack, and that keep their old values
    whole: list[str] = field(default_factory=list)  # of a text file: those whose numbers are written as integers

    @property
    def types(self) -> dict[str, pl.DataType]:
        """The types of the columns that the table then has, as far as it declares them."""
        return {name: column.dtype for name, column in self.after.items() if column.dtype}

    def name_of(self, source: str) -> str:
        """Return the target's name for a column of the rows."""
        return next((name for name, own in self.sources.items() if own == source), source)

    def select(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        """Return the rows with the columns that are written."""
        places = {name: place for place, name in enumerate(rows.collect_schema())}

        def column(name: str, source: str | None) -> pl.Expr:
            values = pl.repeat(None, pl.len()) if source is None else pl.nth(places[source])
            return (values.cast(INTEGER, strict=False) if name in self.whole else values).alias(name)

        return rows.select(column(name, source) for name, source in self.sources.items())


def plan_columns(
    own: Columns, target: TargetTable, options: WriteOptions, try_values: TryValues | None, *, by_key: bool
) -> ColumnChange:
    """Fit the rows' `own` columns, with their readings, to the target's. Without `try_values` there are no rows."""
    if target.columns is None:
        return new_table(own)
    change = ColumnChange(
        after={name: old if target.has_types else ColumnType() for name, old in target.columns.items()}
    )
    unmatched = _match_names(own, target, change)
    null_records = tuple(f"{name.casefold()}." for name, dtype in own.items() if is_untyped(dtype))
    for name in _to_add(unmatched, own, target, options, has_rows=try_values is not None):
        change.sources[name], change.added[name] = name, usual_type(without_empty_records(own[name]))
        change.after[name] = ColumnType(dtype=change.added[name] if target.has_types else None)
    places = {name: place for place, name in enumerate(own)}
    in_order = sorted(change.sources.items(), key=lambda pair: places[str(pair[1])])
    change.sources.clear()
    change.sources.update(in_order)
    if try_values is None:
        return change
    for name, source in in_order:
        if source is None or name in change.added:
            continue
        dtype, column, values = own[source], target.columns[name], partial(try_values, source)
        if not target.has_types:
            has_fractions = dtype.is_float() or dtype.is_decimal()
            if has_fractions and column.dtype == INTEGER and not _error_of(name, values, target, column):
                change.whole.append(name)
        elif column.dtype and zone_of(dtype) and column.dtype in (pl.Date, pl.Datetime) and not zone_of(column.dtype):
            values(partial(_refuse_zone, name, target))
        elif wider := _wider_type(name, dtype, values, target, options.new_columns == "add"):
            change.widened[name], change.after[name] = wider, ColumnType(dtype=wider)
    for name, column in target.columns.items():
        if name in change.sources or column.generated:
            continue
        if name.casefold().startswith(null_records):  # `unnest` finds no fields in a column of null records
            change.sources[name] = None
        elif by_key and not column.has_default:
            _plan_lacking(name, own, target, options, change)
    return change


def new_table(own: Columns) -> ColumnChange:
    """Return the change that gives a table just these columns."""
    return ColumnChange({name: name for name in own}, dict(own), after={name: ColumnType() for name in own})


def values_of(rows: pl.LazyFrame) -> TryValues:
    """Return what tries the values of rows on this machine."""

    height = cache(lambda: int(rows.select(pl.len()).collect().item()))
    held: dict[str, pl.Series] = {}

    def try_values(name: str, attempt: Callable[[pl.Series], object]) -> None:
        if height() > VALUES_AT_ONCE:
            for start in range(0, height(), VALUES_AT_ONCE):
                attempt(only(rows, [name]).slice(start, VALUES_AT_ONCE).collect().to_series().alias(""))
        elif height():
            if name not in held:  # the next columns come along, since a query for each is slow in a wide table
                names = rows.collect_schema().names()
                some = only(rows, names[names.index(name) :][: VALUES_AT_ONCE // height()]).collect()
                held.clear()
                held.update(some.to_dict())
            attempt(held[name].alias(""))

    return try_values


def used_by(condition: Condition, columns: Columns) -> dict[str, pl.DataType]:
    """Return those of the columns that a condition uses."""
    known = {name.casefold() for name in columns}
    names = (find_column(name, columns) for name in condition.names if name.casefold() in known)
    return {name: columns[name] for name in names}


def is_untyped(dtype: pl.DataType) -> bool:
    """Return whether a column of this type has only nulls or `{}`, and no type that its source declares."""
    return without_empty_records(dtype) == EMPTY


def unnested(names: Collection[str]) -> set[str]:
    """Return, in lower case, each column of which `unnest` would make one of these names.

    >>> sorted(unnested(["id", "Address.city.zip"]))
    ['address', 'address.city']
    """
    return {name[:place] for name in map(str.casefold, names) for place, sign in enumerate(name) if sign == "."}


def _match_names(own: Columns, target: TargetTable, change: ColumnChange) -> list[str]:
    """Note the target's column for each of the rows' that has one, and return the others."""
    old, unmatched = target.columns or {}, []
    for source in sorted(own, key=lambda name: name not in old):  # an exact name has the first claim
        try:
            name = find_column(source, old)
        except UnknownColumn:
            unmatched.append(source)
            continue
        except UsageError as error:
            raise DataError(f"{target.label}: {error}") from None
        if old[name].generated:
            raise DataError(f"{target.label} computes its column '{name}' itself; drop it first")
        if name not in change.sources:
            change.sources[name] = source
        elif target.takes_any_column:
            unmatched.append(source)
        else:
            raise DataError(f"two columns would go into '{name}' of {target.label}; drop or rename one first")
    return unmatched


def _to_add(
    unmatched: Collection[str], own: Columns, target: TargetTable, options: WriteOptions, has_rows: bool
) -> Iterator[str]:
    """Yield those of the columns that the target lacks which it is to get. Raise if one has values, and may not."""
    old, adds = target.columns or {}, options.new_columns == "add"
    markers = used_by(options.delete_when, own) if options.delete_when and not adds else {}
    records = unnested(old)
    for name in unmatched:
        may_add = adds or target.takes_any_column
        if name not in (*options.key, *options.partition_by, options.at):
            if name in markers or not (has_rows or adds):
                continue
            can_wait = is_untyped(own[name]) and (len(unmatched) < len(own) or not has_rows)
            if can_wait and (name.casefold() in records or target.has_types or not may_add):
                continue  # it is added with its first value
        if not may_add:
            suggestion = UnknownColumn("", name, list(old)).suggestion
            hint = f". Did you mean '{suggestion}'?" if suggestion else ""
            advice = "drop or rename it first, or set `new_columns: add`"
            raise DataError(f"{target.label} has no column '{name}'; {advice}{hint}")
        yield name


def _plan_lacking(name: str, own: Columns, target: TargetTable, options: WriteOptions, change: ColumnChange) -> None:
    """Decide on a column of the target that rows with a key lack."""
    old = (target.columns or {})[name]
    was_null_record = (old.untyped or old.dtype == EMPTY) and name.casefold() in unnested(own)
    if options.missing_columns == "keep":
        change.kept.append(name)
    elif options.missing_columns == "clear" or was_null_record:
        change.sources[name] = None
    else:
        raise DataError(
            f"{target.label} has a column '{name}' that the new rows lack; give whole rows, "
            "or set `missing_columns: keep` to keep its old values, or `missing_columns: clear` to make them null"
        )


def _refuse_zone(name: str, target: TargetTable, values: pl.Series) -> None:
    """Raise for times with a zone, which a column without one would put on another clock than its old values."""
    if values.count():
        raise DataError(
            f"'{name}' has no zone in {target.label}, which cannot hold '{values.drop_nulls()[0]}' unchanged; "
            "cast the values to `timestamp` first, or change the table"
        )


def _wider_type(
    name: str, own: pl.DataType, try_values: _TryColumn, target: TargetTable, adds: bool
) -> pl.DataType | None:
    """Return the type that a column needs for the new values; None if it holds them. Raise if it cannot have one."""
    old, new = (target.columns or {})[name], usual_type(without_empty_records(own))
    error_of = partial(_error_of, name, try_values, target)
    has_limits = old.length is not None or old.scale is not None
    if new == EMPTY or old == ColumnType() or (own == old.dtype and not (adds and has_limits)):
        return None
    typed = old.dtype and with_types(old.dtype, new)
    if typed and typed != old.dtype and not error_of(ColumnType(dtype=typed)) and target.can_widen(name, typed):
        return typed
    if old.dtype == TEXT and (cell := respelt_cell(own)):
        raise DataError(
            f"'{name}' was read as a float, so {cell} would be respelt in the text column of {target.label}; "
            f"set `types: {{{name}: text}}` in `read`"
        )
    if not (error := error_of(old)):
        return None
    wider = next((dtype for dtype in _candidates(old.dtype, new) if not error_of(ColumnType(dtype=dtype))), None)
    can_widen = wider is not None and target.can_widen(name, wider)
    if can_widen and adds:
        return wider
    advice = "set `new_columns: add`" if can_widen else "change the table"
    raise DataError(f"{str(error).partition('; convert the values')[0]}; convert the values first, or {advice}")


def _error_of(name: str, try_values: _TryColumn, target: TargetTable, column: ColumnType) -> DataError | None:
    """Return why such a column cannot hold the new values, if it cannot."""
    try:
        try_values(target.caster(name, column))
    except DataError as error:
        return error
    return None


def with_types(old: pl.DataType, new: pl.DataType) -> pl.DataType:
    """Return the old type, in which whatever has had no value so far has its new type."""
    if isinstance(old, pl.Struct) and isinstance(new, pl.Struct):
        ours: Mapping[str, pl.DataType] = pl.Schema(new.to_schema())
        fields = pl.Schema(old.to_schema()).items()
        return pl.Struct({name: with_types(inner, ours.get(name, EMPTY)) for name, inner in fields})
    if isinstance(old, pl.List) and isinstance(new, pl.List):
        return pl.List(with_types(parts_of(old)[0], parts_of(new)[0]))
    return new if old == EMPTY else old


def _candidates(old: pl.DataType | None, new: pl.DataType) -> list[pl.DataType]:
    """Return the types, narrowest first, to which a column may be widened for values of the type `new`."""
    if old is None:
        return []
    widest = usual_type(old)
    if isinstance(widest, pl.Decimal) and new.is_numeric():
        return [*(pl.Decimal(MAX_DIGITS, scale) for scale in range(widest.scale, MAX_DIGITS + 1)), FLOAT]
    if widest == DATE and new == TEXT:
        return [TIMESTAMP]
    common = common_type(widest, new)
    gives_a_zone = common is not None and zone_of(common) and not zone_of(widest)  # to old times that have none
    return [widest] if common is None or gives_a_zone else [widest, common]
