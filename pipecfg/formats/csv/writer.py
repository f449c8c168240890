"""Writes a table as CSV, changes an existing CSV file, and marks text that a spreadsheet would run as a formula."""

import codecs
import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import IO, Any, Literal, cast

import polars as pl

from pipecfg.column import type_name
from pipecfg.errors import DataError, UsageError
from pipecfg.formats.concatenate import end_line, kept_records
from pipecfg.formats.csv.parser import FORMULA, Dialect, records, runs_to_end, unmark_name
from pipecfg.formats.inference.encoding import MAX_ROW_BYTES
from pipecfg.formats.options import SUFFIX_SEPARATORS, WriteOptions, check_encoding, parse_separator
from pipecfg.formats.registry import suffix_of
from pipecfg.formats.widening import with_null_records

BLOCK_CHARACTERS = 1 << 20  # of an existing file, that are parsed at a time
_USUAL_SEPARATORS = set(",;|\t")
_TIME = "%H:%M:%S%.f"
_TIMESTAMP = f"%Y-%m-%d {_TIME}"


def check_write(name: str, options: WriteOptions) -> WriteOptions:
    """Return the options with the separator as one character, by default the one that the suffix stands for."""
    default = SUFFIX_SEPARATORS.get((options.format or suffix_of(name)).lower(), ",")
    default = ";" if default == options.decimal else default
    separator = parse_separator(default if options.separator is None else options.separator)
    if options.encoding is not None:
        check_encoding(options.encoding)
        options = replace(options, encoding=None) if codecs.lookup(options.encoding).name == "utf-8" else options
    is_whole = options.mode in (None, "create", "replace", "replace_partitions") and not options.where
    if options.encoding and not is_whole:
        raise UsageError("`encoding` is for a file that is written whole; only one in UTF-8 can be changed", "encoding")
    if options.decimal == "," and not is_whole and options.mode != "append":
        raise UsageError("`decimal` is for a file that is written whole or appended to", "decimal")
    if len(separator) > 1 or not separator.isascii():
        raise UsageError(f"`separator` is one ASCII character when writing, not {separator!r}", separator)
    return replace(options, separator=separator)


def append(rows: pl.LazyFrame, path: Path, options: WriteOptions) -> None:
    """Add rows to a file, in the order of its header. A column that they lack is left empty, and a new one added."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as text:
            while text.read(8 << 20):
                pass
            line_end = "\r\n" if text.newlines == "\r\n" else "\n"
    except UnicodeDecodeError:
        raise DataError(f"cannot append to {path.name}, which is not CSV in UTF-8") from None
    header = next((list(map(unmark_name, cells)) for _, cells in _records(path, options)), [])
    rows = with_null_records(rows)
    _check_types(rows.collect_schema())
    names = rows.collect_schema().names()
    places, counts = {name: place for place, name in enumerate(names)}, Counter(header)
    if added := [name for name in names if name not in counts]:
        _add_columns(path, added, options)
        header += added
    if repeated := [name for name in names if counts[name] > 1]:
        raise DataError(f"cannot append to {path.name}: its first line has no single column '{repeated[0]}'")
    columns = (pl.nth(places[name]) if name in places else pl.lit(None) for name in header)
    ordered = rows.select(column.alias(str(place)) for place, column in enumerate(columns))
    end_line(path, line_end)
    with path.open("ab") as file:
        sink(ordered, file, options, header=False, line_end=line_end).collect()


def drop_rows(path: Path, rest: Path, goes: pl.Series, options: WriteOptions) -> None:
    """Copy a file to `rest` as it is written, without the rows for which `goes` is true."""
    found = _records(path, options)
    with rest.open("w", encoding="utf-8", newline="") as text:
        text.write(next(found)[0])
        rows = ((record, bool("".join(cells).strip())) for record, cells in found)
        text.writelines(kept_records(rows, goes, path.name))


def cells(path: Path, options: WriteOptions, limit: int | None) -> dict[str, list[str | None]]:
    """Return the text of the first rows, or of all, for each name in the header. An empty cell is None."""
    found = (cells for _, cells in _records(path, options))
    header = list(map(unmark_name, next(found, [])))
    rows = list(islice((cells for cells in found if "".join(cells).strip()), limit))
    return {
        name: [unmark_name(row[place]) or None if place < len(row) else None for row in rows]
        for place, name in enumerate(header)
    }


def _add_columns(path: Path, names: list[str], options: WriteOptions) -> None:
    """Add names to the end of a file's header, and an empty cell for each to its other lines."""
    separator, header = options.separator or ",", io.BytesIO()
    sink(pl.LazyFrame(schema=dict.fromkeys(names, pl.String)), header, options).collect()
    wider = path.with_name(f"{path.name}.wider")
    with wider.open("w", encoding="utf-8", newline="") as text:
        for number, (record, _) in enumerate(_records(path, options)):
            line = record.rstrip("\r\n")
            more = separator * len(names) if number else separator + header.getvalue().decode().removesuffix("\n")
            text.write(line + more + record[len(line) :] if line else record)
    wider.replace(path)


def _records(path: Path, options: WriteOptions) -> Iterator[tuple[str, list[str]]]:
    """Yield each record as it is written, with its cells."""
    dialect, rest = Dialect(options.separator or ","), ""
    unclosed = f"cannot change {path.name}, in which a quote opens and is not closed at the end of a cell"
    try:
        with path.open(encoding="utf-8", newline="") as file:
            if not (bom := "\ufeff" * (file.read(1) == "\ufeff")):
                file.seek(0)
            while len(rest) <= MAX_ROW_BYTES and (block := file.read(BLOCK_CHARACTERS) + file.readline()):
                text, rest = rest + block, ""
                for record in records(text, dialect):
                    if record.unclosed is not None:
                        if not runs_to_end(text, record.unclosed):
                            raise DataError(unclosed)
                        rest = text[record.start :]
                        break
                    yield bom + text[record.start : record.end], record.cells
                    bom = ""
    except UnicodeDecodeError:
        raise DataError(f"cannot change {path.name}, which is not CSV in UTF-8") from None
    if rest:
        raise DataError(unclosed)


def sink(
    rows: pl.LazyFrame, path: Path | IO[bytes], options: WriteOptions, *, header: bool = True, line_end: str = "\n"
) -> pl.LazyFrame:
    rows = with_null_records(rows)
    schema, separator = rows.collect_schema(), options.separator or ","
    _check_types(schema)
    if options.formulas != "keep":
        rows = mark(rows, options.marked)
    if options.encoding and isinstance(path, Path):
        rows, path = _encodable(rows, options.encoding), cast(IO[bytes], _RecodedFile(path, options.encoding))
    quoting = _quoting(schema.names(), separator)
    zoned = pl.selectors.datetime(time_zone="*").dt.to_string(f"{_TIMESTAMP}%:z")
    intervals = [
        _format_interval(pl.nth(place), dtype.time_unit).alias(name)
        for place, (name, dtype) in enumerate(schema.items())
        if isinstance(dtype, pl.Duration)
    ]
    return rows.with_columns(zoned, *intervals).sink_csv(
        path,
        include_header=header,
        line_terminator=line_end,
        separator=separator,
        quote_style=quoting,
        null_value='""' if quoting != "always" and len(schema) == 1 else "",  # readers skip a blank line
        decimal_comma=options.decimal == ",",
        datetime_format=_TIMESTAMP,
        time_format=_TIME,
        check_extension=False,
        lazy=True,
    )


class _RecodedFile(io.RawIOBase):
    """Takes UTF-8, and saves it in another encoding. Nobody closes it, so the file is open only during a write."""

    def __init__(self, path: Path, encoding: str) -> None:
        self._path, self._encoder = path, codecs.getincrementalencoder(encoding)()
        self._decoder = codecs.getincrementaldecoder("utf-8")()
        path.write_bytes(b"")

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        with self._path.open("ab") as file:
            file.write(self._encoder.encode(self._decoder.decode(data)))
        return len(data)


def _encodable(rows: pl.LazyFrame, encoding: str) -> pl.LazyFrame:
    """Return the rows, which fail at a name or a cell that the encoding cannot hold."""

    def check(name: str, text: str) -> None:
        try:
            text.encode(encoding)
        except UnicodeEncodeError as error:
            raise DataError(f"column '{name}' has {text[error.start]!r}, which {encoding} cannot hold") from None

    def check_cells(batch: pl.DataFrame) -> pl.DataFrame:
        for cells in batch.select(pl.selectors.string(include_categorical=True) | pl.selectors.enum()):
            check(cells.name, cells.alias("").cast(pl.String).str.join().item())
        return batch

    for name in rows.collect_schema():
        check(name, name)
    return rows.map_batches(check_cells, streamable=True, validate_output_schema=False)


def _format_interval(value: pl.Expr, unit: str) -> pl.Expr:
    """Spell an interval as pandas does: `2 days 03:00:00`, or `-1 days +23:00:00` for minus an hour."""
    nanoseconds = {"ms": 10**6, "us": 10**3, "ns": 1}[unit]
    ticks, ticks_a_day = value.to_physical(), 86_400 * 10**9 // nanoseconds
    clock = (ticks % ticks_a_day * nanoseconds).cast(pl.Time).dt.to_string(_TIME)
    sign = pl.when(ticks < 0).then(pl.lit("+")).otherwise(pl.lit(""))
    return pl.format("{} days {}{}", ticks // ticks_a_day, sign, clock)


def _check_types(schema: pl.Schema) -> None:
    for name, dtype in schema.items():
        if dtype.is_nested() or dtype in (pl.Binary, pl.Object):
            advice = "drop or convert the column, or write Parquet"
            raise DataError(f"CSV cannot hold '{name}', which is {type_name(dtype)}; {advice}")


def _quoting(names: list[str], separator: str) -> Literal["always", "non_numeric", "necessary"]:
    if separator not in _USUAL_SEPARATORS:  # it may stand in a number or a date, which Polars would leave bare
        return "always"
    # Quotes keep a reader from taking another mark for the separator.
    other_separators = _USUAL_SEPARATORS.difference(separator).intersection("".join(names))
    return "non_numeric" if other_separators or (len(names) == 1 and separator != ",") else "necessary"


def _mark_name(name: str) -> str:
    """Return a column's name as a header has it.

    >>> [_mark_name(text) for text in ("=1+1", "@SUM(A1)", "-cmd|x", "-5", "+49(30) 123", "@ann")]
    ["'=1+1", "'@SUM(A1)", "'-cmd|x", '-5', '+49(30) 123', '@ann']
    """
    return f"'{name}" if re.match(FORMULA, name) else name


def mark(rows: pl.LazyFrame, counts: list[int]) -> pl.LazyFrame:
    """Mark the formulas among names and cells. Their numbers are added to `counts` as the rows are computed."""

    def mark_cells(batch: pl.DataFrame) -> pl.DataFrame:
        for cells in batch.get_columns():
            if cells.dtype == pl.String and (found := cells.alias("").str.contains(f"^{FORMULA}").sum()):
                counts.append(int(found))
                batch = batch.with_columns(cells.alias("").str.replace(f"^{FORMULA}", "'$0").alias(cells.name))
        return batch

    rows = rows.with_columns((pl.selectors.categorical() | pl.selectors.enum()).cast(pl.String))
    schema = rows.collect_schema()
    if pl.String in schema.dtypes():
        rows = rows.map_batches(mark_cells, streamable=True, validate_output_schema=False)
    if names := {name: _mark_name(name) for name in schema if _mark_name(name) != name}:
        counts.append(len(names))
    return rows.rename(names)
