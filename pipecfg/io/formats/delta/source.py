"""Reads Delta Lake tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property, partial
from typing import Any
from urllib.parse import unquote

import polars as pl

from pipecfg.errors import DataError
from pipecfg.io.files import MemoryFile
from pipecfg.io.formats.delta.place import Place, scan_options
from pipecfg.io.formats.frames import StackedSchema
from pipecfg.io.formats.pruning import ORDERED, Bounds, as_tree, may_hold
from pipecfg.io.formats.widening import usual_schema, usual_type
from pipecfg.io.locations import Location
from pipecfg.io.read_options import ReadOptions
from pipecfg.io.urls import RemotePath
from pipecfg.io.workers import is_large
from pipecfg.tables.columns import FLOAT, TEXT
from pipecfg.tables.source_sink import Piece, PieceRows, Predicate, Source, Work

_ROW = "\0row"


class DeltaSource(Source):
    """Tables stacked by column name, each at the version that it had when it was opened."""

    def __init__(self, label: str, locations: Sequence[Location], options: ReadOptions) -> None:
        self.label, self._scans, self._versions = label, [], []
        self._tables: list[tuple[Place, Any]] = []
        self._is_renamed = bool(options.rename)
        for location in locations:
            with (place := Place(location, options.storage)).explaining("read"):
                if (table := place.open(options.version)) is None:
                    raise DataError(f"no Delta Lake table was found at {place.label}")
                if place.remote and "%" in table.table_uri:  # Polars would look for the files at the escaped path
                    raise DataError(
                        f"{place.label} cannot be read: in a store, the path of a Delta Lake table cannot have "
                        "spaces, % or letters outside ASCII"
                    )
                self._tables.append((place, table))
                self._scans.append(place.scan(table))
                self._scans[-1].explain()  # which refuses the features that Polars cannot read
                self._versions.append(f"{table.metadata().id}@{table.version()}")
        named = [MemoryFile(str(location), b"") for location in locations]
        self._stacked = StackedSchema(label, named, list(map(usual_schema, self._scans)), options)
        self.columns = self._stacked.columns

    def scan(self) -> pl.LazyFrame:
        return pl.concat(self._stacked.conform(index, rows) for index, rows in enumerate(self._scans))

    def scan_of(self, used: Any) -> pl.LazyFrame:
        self._stacked.refuse_renamed(self, used)
        return self.scan()

    def version(self) -> str:
        return " ".join(self._versions)

    def shared_bytes(self) -> int:
        size = sum(int(actions["size_bytes"].sum()) for actions in self._actions)
        return size if is_large(size, in_store=self._tables[0][0].remote is not None) else 0

    def pieces(self, names: Sequence[str], size: int | None, wanted: Predicate = lambda: None) -> list[Piece] | None:
        """A piece is a share of the rows of a file whose partition and statistics allow a wanted row."""
        self._stacked.refuse_renamed(self, names)
        test, pieces = as_tree(wanted()), list[Piece]()
        for index, ((place, table), actions) in enumerate(zip(self._tables, self._actions, strict=True)):
            with place.explaining("read"):
                uris, keys = table.file_uris(), table.metadata().partition_columns
                deleted = _deleted_rows(table, paths := actions["path"].to_list())
            if deleted is None or not all(map(str.endswith, uris, map(unquote, paths))):
                return None
            schema = self._scans[index].collect_schema()
            values = {key: actions["partition"].struct.field(key).cast(schema[key]) for key in keys}
            reader = _FileReader(place.remote, schema, self._stacked.only(index), names or list(self.columns)[:1])
            for row in may_hold(test, self._bounds(actions, schema, values), len(uris)).arg_true():
                own = {key: each.gather(row) for key, each in values.items()}
                read, total = partial(reader.read, uris[row], own, deleted.get(paths[row])), actions["size_bytes"][row]
                count = max(round(total / size), 1) if size else 1
                pieces += [Work(partial(read, part, count), total // count) for part in range(count)]
        return pieces

    @cached_property
    def _actions(self) -> list[pl.DataFrame]:
        """For each table, what its log says of its files."""
        return [pl.DataFrame(table.get_add_actions()) for _, table in self._tables]

    def _bounds(self, actions: pl.DataFrame, schema: pl.Schema, values: dict[str, pl.Series]) -> Bounds:
        if self._is_renamed:
            return {}
        bounds = {key: (each, each) for key, each in values.items()}
        ends = [actions[end].struct.unnest() for end in ("min", "max") if actions.schema.get(end) == pl.Struct]
        for name, dtype in schema.items() if len(ends) == 2 else ():
            if dtype in ORDERED and name not in values and all(end.schema.get(name) == dtype for end in ends):
                bounds[name] = ends[0][name], _above(ends[1][name])
        return {name: each for name, each in bounds.items() if usual_type(schema[name]) == self.columns.get(name)}


def _above(greatest: pl.Series) -> pl.Series:
    """Return true upper bounds. A log leaves NaN out, and may cut text short and times to the millisecond."""
    if greatest.dtype == pl.Datetime:
        return greatest + timedelta(milliseconds=1)
    if greatest.dtype == TEXT:
        return greatest + "\U0010ffff"
    return greatest + float("nan") if greatest.dtype == FLOAT else greatest


def _deleted_rows(table: Any, paths: Sequence[str]) -> dict[str, pl.Series] | None:
    """Return the rows in each file's deletion vector, or None if it is not sure which file one belongs to."""
    if "deletionVectors" not in (table.protocol().reader_features or ()):
        return {}
    by_name: dict[str, list[str]] = {}
    for path in paths:
        by_name.setdefault(unquote(path).rpartition("/")[2], []).append(path)
    deleted = {}
    for batch in map(pl.DataFrame, table.deletion_vectors()):
        for uri, kept in zip(map(unquote, batch["filepath"]), batch["selection_vector"], strict=True):
            found = [path for path in by_name.get(uri.rpartition("/")[2], ()) if uri.endswith(f"/{unquote(path)}")]
            if len(found) != 1:
                return None
            deleted[found[0]] = (~kept).arg_true()
    return deleted


@dataclass(frozen=True)
class _FileReader:
    """Reads the files of one table without its log, as `scan_delta` would."""

    remote: RemotePath | None
    schema: pl.Schema
    stacked: StackedSchema
    names: Sequence[str]

    def read(self, uri: str, keys: dict[str, pl.Series], deleted: pl.Series | None, part: int, count: int) -> PieceRows:
        try:
            rows = pl.scan_parquet(
                uri,
                schema={name: dtype for name, dtype in self.schema.items() if name not in keys},
                glob=False,
                hive_partitioning=False,
                missing_columns="insert",
                extra_columns="ignore",
                cast_options=pl.ScanCastOptions(
                    integer_cast="upcast",
                    float_cast=["upcast", "downcast"],
                    datetime_cast=["nanosecond-downcast", "millisecond-upcast", "convert-timezone"],
                    missing_struct_fields="insert",
                    extra_struct_fields="ignore",
                    categorical_to_string="allow",
                ),
                **scan_options(uri, self.remote.storage) if self.remote else {},
            )
            first = 0
            if count > 1:
                height = rows.select(pl.len()).collect().item()
                first = height * part // count
                rows = rows.slice(first, height * (part + 1) // count - first)
            if deleted is not None:
                rows = rows.with_row_index(_ROW, first).filter(~pl.col(_ROW).is_in(deleted.implode()))
            rows = rows.with_columns(pl.lit(value).first().alias(key) for key, value in keys.items())
            rows = self.stacked.conform(0, rows.select(pl.selectors.by_name(list(self.schema))))
            yield from rows.select(pl.selectors.by_name(self.names)).collect_batches()
        except (pl.exceptions.PolarsError, OSError) as error:
            cause = self.remote.error_message(error) if self.remote else error
            raise DataError(f"cannot read {self.remote.label if self.remote else uri}: {cause}") from None
        return None
