"""The tasks that write and rewrite the Parquet files of a Delta Lake table, on Spark's workers."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from functools import reduce
from typing import Any

import polars as pl

from pipecfg.column import DATE, EMPTY, TEXT, Columns, only, type_name
from pipecfg.errors import DataError
from pipecfg.formats.listing import NULL_PARTITION
from pipecfg.formats.parquet.delta import scan_data_file
from pipecfg.formats.widening import fields_of, items_of, parts_of, usual_type
from pipecfg.write.columns import ColumnChange, with_types
from pipecfg.write.description import Selection, cast_exactly, conform
from pipecfg.write.parts import GetSelection, split_batch
from pipecfg.write.stored_files import partition_verdict
from pipecfg.write.tasks import StoredFile, Workspace

STATISTICS_COLUMNS = 32  # as many as other writers describe
MAX_TEXT = 64  # characters of a column's least or greatest value


@dataclass(frozen=True)
class DataFile:
    file: StoredFile
    values: pl.DataFrame  # of the partition keys, as one row
    size: int
    statistics: str = ""  # of a new file, as the log has them
    ranges: Mapping[str, tuple[Any, Any]] = field(default_factory=dict)  # of an old file's integers and dates


def can_partition(columns: Columns, keys: Sequence[str]) -> bool:
    """Return whether `Layout` can write files for these keys."""
    are_plain = all(key in columns and not columns[key].is_nested() and columns[key] != pl.Binary for key in keys)
    return are_plain and len(keys) < len(columns)


@dataclass(frozen=True)
class Layout:
    """The stored columns and the partition keys of some files."""

    label: str
    columns: Columns
    keys: Sequence[str]

    def write(self, space: Workspace, rows: pl.DataFrame) -> list[DataFile]:
        """Write one file for each partition."""
        stored = as_stored(self.label, rows.lazy(), self.columns, self.keys).collect()
        files = []
        for _, partition in split_batch(stored, self.keys) if stored.height else ():
            data = pl.DataFrame([column for column in partition if column.name not in self.keys])
            data.write_parquet(path := space.new_path(), compression="snappy")
            values, size = pl.DataFrame([partition[key].gather(0) for key in self.keys]), path.stat().st_size
            files.append(DataFile(space.keep(path), values, size, _statistics(data)))
        return files

    def scan(self, space: Workspace, file: DataFile) -> pl.LazyFrame:
        """Return a file's rows as the table has them."""
        stored = {name: dtype for name, dtype in self.columns.items() if name not in self.keys}
        rows = scan_data_file(space.fetch(file.file), stored)
        return only(rows.with_columns(pl.lit(value).first() for value in file.values), list(self.columns))

    def convert(self, old: "Layout", columns: ColumnChange | None, space: Workspace, file: DataFile) -> list[DataFile]:
        """Write a file anew in this layout. `columns` has the table's names for those of new rows."""
        rows = old.scan(space, file)
        return self.write(space, (columns.select(rows) if columns else rows).collect())

    def distinct(self, names: Sequence[str], space: Workspace, file: DataFile) -> pl.DataFrame:
        return only(self.scan(space, file), names).unique().collect()

    def type_in(self, name: str, space: Workspace, file: DataFile) -> pl.DataType:
        return type_by_values(only(self.scan(space, file), [name]).collect().to_series())

    def rest_of(self, get_selection: GetSelection, space: Workspace, file: DataFile) -> list[DataFile] | None:
        """Return the files that take this one's place once the selected rows are gone; None if it has none of them."""
        selection = get_selection(space)
        names = [name for name in selection.columns if name in self.columns] or list(self.columns)[:1]
        in_folders = [key for key in self.keys if key in selection.columns]
        values = as_compared(self.label, file.values.lazy(), selection)[in_folders] if in_folders else pl.DataFrame()
        if (verdict := partition_verdict(self.label, selection, values)) is not None:
            return [] if verdict else None
        if not (selection.where or _may_hold(file, selection.values)):
            return None
        rows = self.scan(space, file)
        goes = selection.mask(self.label, as_compared(self.label, only(rows, names), selection))
        return self.write(space, rows.collect().filter(~goes)) if goes.any() else None


def type_by_values(values: pl.Series) -> pl.DataType:
    """Return a stored column's type, with `EMPTY` for text without a value: that is how Delta holds an unknown type."""
    if isinstance(values.dtype, pl.Struct):
        return pl.Struct({name: type_by_values(field) for name, field in fields_of(values).items()})
    if isinstance(values.dtype, pl.List):
        return pl.List(type_by_values(items_of(values)))
    return EMPTY if values.dtype == TEXT and values.null_count() == len(values) else values.dtype


def merged_types(found: Sequence[pl.DataType]) -> pl.DataType:
    """Return the `type_by_values` of a column, given those of its parts."""
    return reduce(with_types, found)


def _may_hold(file: DataFile, keys: pl.DataFrame) -> bool:
    ranged = (column for column in keys if column.name in file.ranges)
    return bool(keys.height) and all(column.is_between(*file.ranges[column.name]).any() for column in ranged)


def _statistics(rows: pl.DataFrame) -> str:
    """Return what lets readers skip the file. A bound that the log cannot hold exactly is left out."""
    columns = [column for column in rows.get_columns()[:STATISTICS_COLUMNS] if not column.dtype.is_nested()]
    bounds = {column.name: found for column in columns if (found := _bounds(column.alias("").drop_nulls()))}
    return json.dumps(
        {
            "numRecords": rows.height,
            "minValues": {name: least for name, (least, _) in bounds.items()},
            "maxValues": {name: greatest for name, (_, greatest) in bounds.items()},
            "nullCount": {column.name: column.null_count() for column in columns},
        }
    )


def _bounds(values: pl.Series) -> list[Any] | None:
    dtype = values.dtype
    if values.is_empty() or dtype == pl.Binary or (dtype.is_float() and not values.is_finite().all()):
        return None
    ends = values.gather([values.arg_min() or 0, values.arg_max() or 0])
    if dtype.is_temporal():
        if isinstance(dtype, pl.Datetime):  # the log has milliseconds
            ends = ((ends.to_physical() + pl.Series([0, 999])) // 1000 * 1000).cast(dtype)
        clock = "" if dtype == DATE else "T%H:%M:%S%.3f" + "Z" * bool(getattr(dtype, "time_zone", None))
        has_four_digits = ends.dt.year().is_between(1, 9999).fill_null(False).all()
        return ends.dt.to_string(f"%Y-%m-%d{clock}").to_list() if has_four_digits else None
    if isinstance(dtype, pl.Decimal):
        is_exact = all(Decimal(text := repr(float(end))) == end and "e" not in text for end in ends)
        return list(map(float, ends)) if is_exact else None
    return None if dtype == TEXT and max(map(len, ends)) > MAX_TEXT else ends.to_list()


def stored_types(columns: Columns) -> dict[str, pl.DataType]:
    return {name: stored_type(name, dtype) for name, dtype in columns.items()}


def is_generated(field: Any) -> bool:
    return "delta.generationExpression" in field.metadata


def arrow_schema(stored: Columns, table: Any = None) -> Any:
    """Return these columns in Arrow's types, with the `not null` and the comments that the table has for them."""
    import pyarrow as pa

    def like(fields: Any, old_fields: Any) -> list[Any]:
        old = {field.name.casefold(): field for field in old_fields}
        return [kept(field, old[field.name.casefold()]) if field.name.casefold() in old else field for field in fields]

    def kept(field: Any, old: Any) -> Any:
        is_record = pa.types.is_struct(field.type) and pa.types.is_struct(old.type)
        dtype = pa.struct(like(field.type, old.type)) if is_record else field.type
        return pa.field(field.name, dtype, old.nullable, old.metadata)

    schema = pl.DataFrame(schema=dict(stored)).to_arrow(compat_level=pl.CompatLevel.oldest()).schema
    return schema if table is None else pa.schema(like(schema, pa.schema(table.schema().to_arrow())))


def delta_schema(stored: Columns, table: Any = None) -> Any:
    from deltalake import Schema

    return Schema.from_arrow(arrow_schema(stored, table))


def as_stored(label: str, rows: pl.LazyFrame, columns: Columns, keys: Sequence[str] = ()) -> pl.LazyFrame:
    """Return the rows with these columns, for a table that has these partition `keys`."""
    own = rows.collect_schema()
    for key in (key for key in keys if own.get(key) in (TEXT, pl.Binary)):
        is_null = pl.first().is_in(["", NULL_PARTITION]) if own[key] == TEXT else pl.first() == b""
        if (unfit := only(rows, [key]).filter(is_null).head(1).collect()).height:
            text = unfit.item() or "empty text"
            raise DataError(f"'{key}' holds {text}, which would be null as a partition of {label}")
    places = {name: place for place, name in enumerate(own)}
    return rows.select(
        _exactly(pl.nth(places[name]), own[name], dtype, name)
        if name in own
        else pl.repeat(None, pl.len(), dtype=dtype).alias(name)
        for name, dtype in columns.items()
    )


def as_compared(label: str, rows: pl.LazyFrame, selection: Selection) -> pl.DataFrame:
    """Return stored values in the usual types, with nulls for the columns that only the selection has."""
    usual = {name: usual_type(dtype) for name, dtype in rows.collect_schema().items()}
    return conform(label, rows, {**selection.columns, **usual}).collect()


def stored_type(name: str, dtype: pl.DataType) -> pl.DataType:
    """Return the type in which Delta holds such values, or some of them."""
    if isinstance(dtype, pl.List | pl.Array):
        return pl.List(stored_type(name, parts_of(dtype)[0]))
    if isinstance(dtype, pl.Struct) and dtype.fields:
        return pl.Struct({key: stored_type(name, inner) for key, inner in pl.Schema(dtype.to_schema()).items()})
    if isinstance(dtype, pl.Datetime):
        return pl.Datetime("us", "UTC" if dtype.time_zone else None)
    if dtype in (pl.Time, pl.Duration, pl.Object):
        raise DataError(f"Delta Lake cannot hold '{name}', which is {type_name(dtype)}; cast it to text or a number")
    return TEXT if dtype in (EMPTY, pl.Enum, pl.Struct) else usual_type(dtype)


def _exactly(value: pl.Expr, source: pl.DataType, target: pl.DataType, name: str) -> pl.Expr:
    """Return the value as `target`, which may be narrower. Computing it fails if that would change one."""

    def convert(values: pl.Series) -> pl.Series:
        with suppress(DataError):
            return cast_exactly("", name, target, values)
        what = "microseconds, the finest times of Delta Lake" if source.is_temporal() else f"Delta's {target}"
        raise DataError(f"'{name}' has a value that would change as {what}; round it, or cast it to text")

    return (value if source == target else value.map_batches(convert, target, is_elementwise=True)).alias(name)
