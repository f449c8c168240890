"""Parquet, read by Polars itself so that filters and projections reach into the file."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import polars as pl

from pipecfg.errors import DataError, UsageError
from pipecfg.io.atomic.options import WriteOptions
from pipecfg.io.files import DiskFile, File
from pipecfg.io.inference.guess import typed_values
from pipecfg.io.inference.sheets import align_names
from pipecfg.io.read_options import ReadOptions
from pipecfg.tables.columns import EMPTY, INTEGER, TEXT, common_type, type_name
from pipecfg.tables.source_sink import Piece, Source, SourceError


def read(label: str, files: Sequence[File], options: ReadOptions) -> Source:
    options.refuse("Parquet", "sheet", "separator", "encoding", "skip", "header", "nulls", "decimal", "dates")
    if options.types:
        raise UsageError("`types` does not apply to Parquet, which has its own; use a `cast` step", "types")
    return ParquetSource(label, files, options.source)


def sink(rows: pl.LazyFrame, path: Path, options: WriteOptions) -> pl.LazyFrame:
    return rows.sink_parquet(path, lazy=True)


class ParquetSource(Source):
    def __init__(self, label: str, files: Sequence[File], source_column: str | None) -> None:
        self.label, self._files = label, files
        schemas = [_schema(file) for file in files]
        self._names = align_names([list(schema) for schema in schemas])
        columns: dict[str, pl.DataType] = {}
        for file, names, schema in zip(files, self._names, schemas, strict=True):
            for name, dtype in zip(names, schema.values(), strict=True):
                if (common := common_type(columns.get(name, EMPTY), dtype)) is None:
                    kinds = f"{type_name(dtype)}, but {type_name(columns[name])} in the files before it"
                    raise DataError(f"{file.label}: column '{name}' is {kinds}")
                columns[name] = common
        self._constants = _partition_values(files)  # a value for each file
        if source_column is not None:
            if source_column in columns or source_column in self._constants:
                raise UsageError(f"{label} has a column '{source_column}'; give `source` another name", source_column)
            self._constants[source_column] = pl.Series([file.label for file in files])
        self.columns = columns | {name: each.dtype for name, each in self._constants.items() if name not in columns}

    def scan(self) -> pl.LazyFrame:
        self.finish()
        return pl.concat(self._rows(index) for index in range(len(self._files)))

    def pieces(self, names: Sequence[str], size: int | None) -> list[Piece] | None:
        self.finish()
        pieces: list[Piece] = []
        for index, file in enumerate(self._files):
            rows = _scan(file).select(pl.len()).collect().item()
            step = rows * (size or file.size) // file.size + 1
            pieces += [partial(self._piece, index, names, start, step) for start in range(0, rows, step)]
        return pieces or None

    def _piece(self, index: int, names: Sequence[str], start: int, count: int) -> Iterator[pl.DataFrame]:
        self._files[index].check()
        wanted = pl.selectors.by_name(names or list(self.columns)[:1])
        yield from self._rows(index).select(wanted).slice(start, count).collect_batches()
        self._files[index].check()

    def finish(self) -> None:
        try:
            for file in self._files:
                file.check()
        except DataError as error:
            raise SourceError(self, str(error)) from error

    def _rows(self, index: int) -> pl.LazyFrame:
        rows = _scan(self._files[index])
        values = {name: pl.lit(each.slice(index, 1)).first() for name, each in self._constants.items()}
        values |= {name: pl.nth(place) for place, name in enumerate(self._names[index])}
        # Only a lenient cast matches the fields of records by name.
        typed = {
            name: values.get(name, pl.lit(None)).cast(dtype, strict=not dtype.is_nested())
            for name, dtype in self.columns.items()
        }
        return rows.select(**typed)


def _scan(file: File) -> pl.LazyFrame:
    if not isinstance(file, DiskFile):
        return pl.scan_parquet(file.content())
    if file.descriptor is None:
        return pl.scan_parquet(file.path, glob=False, hive_partitioning=False)
    with open(file.descriptor, "rb", closefd=False) as stream:
        return pl.scan_parquet(stream)


def _schema(file: File) -> dict[str, pl.DataType]:
    try:
        rows = _scan(file)
        stored = rows.collect_schema()
        schema = {name: usual_type(dtype) for name, dtype in stored.items()}
        for place, (name, dtype) in enumerate(stored.items()):
            if dtype in (pl.UInt64, pl.Int128, pl.UInt128):
                beyond = pl.nth(place).cast(INTEGER, strict=False).null_count() > pl.nth(place).null_count()
                schema[name] = TEXT if rows.select(beyond).collect().item() else INTEGER
    except (pl.exceptions.PolarsError, OSError) as error:
        problem = "is empty" if file.size == 0 else f"is not a readable Parquet file: {str(error).splitlines()[0]}"
        raise DataError(f"{file.label} {problem}") from error
    return schema


def usual_type(dtype: pl.DataType) -> pl.DataType:
    """The type that pipelines use for such values."""
    if isinstance(dtype, pl.Categorical | pl.Enum):
        return TEXT
    if isinstance(dtype, pl.Datetime):
        return pl.Datetime("ns" if dtype.time_unit == "ns" else "us", "UTC" if dtype.time_zone else None)
    if isinstance(dtype, pl.List | pl.Array):
        return pl.List(usual_type(dtype.inner))  # type: ignore[arg-type]
    if isinstance(dtype, pl.Struct):
        return pl.Struct({name: usual_type(field) for name, field in pl.Schema(dtype.to_schema()).items()})
    if dtype.is_float():
        return pl.Float64()
    return INTEGER if dtype.is_integer() else dtype


def _partition_values(files: Sequence[File]) -> dict[str, pl.Series]:
    keys = dict.fromkeys(key for file in files for key in file.partition)
    return {key: typed_values(pl.Series([file.partition.get(key) for file in files], dtype=TEXT)) for key in keys}
