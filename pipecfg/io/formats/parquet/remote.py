"""Parquet files in an object store. A query fetches only the partitions, row groups and columns that it needs."""

import io
import json
from collections.abc import Container, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import polars as pl
from polars.io.plugins import register_io_source

from pipecfg.errors import DataError
from pipecfg.io.atomic.changes import only
from pipecfg.io.formats.frames import StackedSchema
from pipecfg.io.formats.parquet import ParquetFile
from pipecfg.io.formats.parquet.arrow_reader import ArrowReader
from pipecfg.io.formats.partition_keys import from_text
from pipecfg.io.formats.widening import usual_schema, usual_type
from pipecfg.io.parallel import map_ahead
from pipecfg.io.read_options import ReadOptions
from pipecfg.io.urls import RemoteFile
from pipecfg.tables.columns import DATE, FLOAT, INTEGER, TEXT, TIMESTAMP, TIMESTAMPTZ
from pipecfg.tables.source_sink import SchemaChanged, Source, SourceError

REQUESTS_AT_ONCE = 16
Bounds = Mapping[str, tuple[pl.Series, pl.Series]]  # a column's least and greatest value in each part; null if unknown


class RemoteParquetSource(Source):
    """The columns are those of the last file, until a query opens a file that has others."""

    def __init__(self, label: str, files: Sequence[RemoteFile], options: ReadOptions) -> None:
        self.label, self._files, self._options = label, files, options
        self.size, self.columns = sum(file.size for file in files), {}
        self._opened: dict[int, tuple[ParquetFile, dict[str, pl.DataType]]] = {}
        self._open([len(files) - 1])

    def scan(self) -> pl.LazyFrame:
        return register_io_source(self._batches, schema=pl.Schema(self.columns), is_pure=True)

    def confirm(self) -> bool:
        return self._open(range(len(self._files)))

    def version(self) -> str:
        return repr([(file.label, file.version) for file in self._files])

    def finish(self) -> None:
        remote = self._files[0].remote
        if listing := remote.list_files():
            now = {f"{listing[0]}/{name}": version for name, version in listing[1].items()}
        else:
            now = {remote.path: remote.version_of(remote.path)}
        if any(now.get(file.path) != file.version for file in self._files):
            raise SourceError(self, f"{self.label} has changed while it was being read; run the pipeline again")

    def _open(self, indices: Sequence[int]) -> bool:
        """Fetch the footers of these files. Return whether that has changed the columns."""
        if not (unseen := [index for index in indices if index not in self._opened]):
            return False
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            files = list(pool.map(ParquetFile, [self._files[index] for index in unseen]))
        self._opened |= {index: (file, usual_schema(file.scan())) for index, file in zip(unseen, files, strict=True)}
        last = self._opened[len(self._files) - 1]
        schemas = [self._opened.get(index, last)[1] for index in range(len(self._files))]
        self._stacked = StackedSchema(self.label, self._files, schemas, self._options)
        before, self.columns = self.columns, self._stacked.columns
        self.partial = len(self._opened) < len(self._files)
        return list(before.items()) != list(self.columns.items())

    def _batches(
        self, wanted: list[str] | None, predicate: pl.Expr | None, limit: int | None, _: int | None
    ) -> Iterator[pl.DataFrame]:
        names = list(self.columns) if wanted is None else wanted
        used = {*names, *(predicate.meta.root_names() if predicate is not None else ())}
        # A limit counts the rows before the predicate, so none of those may be passed over.
        test = _as_tree(predicate) if limit is None else None
        try:
            chosen = _may_hold(test, self._partition_bounds(), len(self._files)).arg_true().to_list()
            if self._open(chosen):
                raise SchemaChanged
            self._stacked.refuse_renamed(self, used)
            unused = () if self._options.rename else self.columns.keys() - used
            parts = [(index, groups, unused) for index in chosen for groups in self._groups(index, test)]
            for frame in map_ahead(self._fetch, parts):
                rows = self._stacked.conform(frame[0], frame[1]).slice(0, limit)
                yield only(rows if predicate is None else rows.filter(predicate), names).collect()
                if limit is not None and (limit := limit - frame[2]) <= 0:
                    return
        except SourceError:
            raise
        except DataError as error:
            raise SourceError(self, str(error)) from error

    def _fetch(self, part: tuple[int, list[int], Container[str]]) -> tuple[int, pl.LazyFrame, int]:
        index, groups, unused = part
        rows = self._reader(index).read_groups(groups, unused)
        return index, self._opened[index][0].completed(rows.lazy()), rows.height

    def _reader(self, index: int) -> ArrowReader:
        reader = self._opened[index][0].arrow
        assert reader
        return reader

    def _partition_bounds(self) -> Bounds:
        last = len(self._files) - 1
        bounds = {}
        for key in self._files[last].partition.keys() - self._reader(last).schema.keys():
            texts = pl.Series([file.partition.get(key) for file in self._files], dtype=TEXT)
            is_described = key in self._opened[last][1]
            values = from_text(texts, self.columns[key]) if is_described else self._stacked.constants[key]
            bounds[key] = values, values
        return {} if self._options.rename else bounds

    def _groups(self, index: int, test: Any) -> list[list[int]]:
        """Return the row groups that may hold a wanted row, in lists that are read together."""
        reader = self._reader(index)
        groups = list(map(reader.footer.row_group, range(reader.footer.num_row_groups)))
        levels = json.loads(reader.metadata.get("pandas", "{}")).get("index_columns", ())
        if groups and any(isinstance(level, dict) and level["name"] is not None for level in levels):
            return [list(range(len(groups)))]  # the index is counted from the file's first row
        bounds = {}
        for place, leaf in enumerate(reader.footer.schema if test and not self._options.rename else ()):
            name, dtype = leaf.path, reader.schema.get(leaf.path)
            if dtype not in _ORDERED or leaf.physical_type == "INT96" or usual_type(dtype) != self.columns.get(name):
                continue
            found = [group.column(place).statistics for group in groups]
            try:
                least, greatest = (
                    pl.Series(
                        [getattr(each, end) if each and each.has_min_max else None for each in found], dtype=dtype
                    )
                    for end in ("min", "max")
                )
            except (TypeError, ValueError, OverflowError):  # they are not of the column's type, as for a UUID
                continue
            # NaN is the greatest float, but statistics leave it out.
            bounds[name] = least, (greatest + float("nan") if dtype == FLOAT else greatest)
        return [[group] for group in _may_hold(test, bounds, len(groups)).arg_true()]


_ORDERED = (INTEGER, pl.Int32, pl.Int16, pl.Int8, FLOAT, TEXT, DATE, TIMESTAMP, TIMESTAMPTZ)
_MIRRORED = {"Gt": "Lt", "GtEq": "LtEq", "Lt": "Gt", "LtEq": "GtEq", "Eq": "Eq"}


def _as_tree(predicate: pl.Expr | None) -> Any:
    """Return a predicate as Polars' JSON, which is its only form that can be taken apart."""
    try:
        return None if predicate is None else json.loads(predicate.meta.serialize(format="json"))
    except (pl.exceptions.PolarsError, ImportError):  # it calls a function that cannot be pickled
        return None


def _expression(tree: Any) -> pl.Expr:
    return pl.Expr.deserialize(io.StringIO(json.dumps(tree)), format="json")


def _may_hold(tree: Any, bounds: Bounds, count: int) -> pl.Series:
    """Return for each part whether a predicate may be true for a row of it. In any doubt it may."""
    always = pl.repeat(True, count, eager=True)
    binary = tree.get("BinaryExpr", {}) if isinstance(tree, dict) else {}
    if (operator := binary.get("op")) in ("And", "LogicalAnd", "Or", "LogicalOr"):
        left, right = (_may_hold(binary[side], bounds, count) for side in ("left", "right"))
        return left & right if operator.endswith("And") else left | right
    if tree is None or "Anonymous" in json.dumps(tree):
        return always
    names = set((expression := _expression(tree)).meta.root_names())
    if not names or not names <= bounds.keys():
        return always
    try:
        if all(bounds[name][0] is bounds[name][1] for name in names):  # each part has one value
            values = pl.DataFrame({name: bounds[name][0] for name in names})
            unknown = pl.any_horizontal(pl.all().is_null())
            return values.select(expression.fill_null(False) | unknown).to_series()
        if operator not in _MIRRORED:
            return always
        column, value = _expression(binary["left"]), _expression(binary["right"])
        if not column.meta.is_column():
            column, value, operator = value, column, _MIRRORED[operator]
        if not column.meta.is_column() or value.meta.root_names():
            return always
        least, greatest = map(pl.lit, bounds[names.pop()])
        tests = {"Gt": greatest > value, "GtEq": greatest >= value, "Lt": least < value, "LtEq": least <= value}
        return pl.select(tests.get(operator, tests["GtEq"] & tests["LtEq"]).fill_null(True)).to_series()
    except pl.exceptions.PolarsError:  # the query itself tells whether that is an error
        return always
