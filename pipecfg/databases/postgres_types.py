"""PostgreSQL's types: what each holds, and how its values are fetched with COPY, loaded and stored."""

import re
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, date, datetime, time
from decimal import Decimal
from io import BytesIO
from itertools import islice
from selectors import EVENT_READ, DefaultSelector
from typing import Any

import polars as pl
import psycopg
from psycopg.abc import Buffer
from psycopg.adapt import AdaptersMap, Loader, PyFormat, Transformer
from psycopg.pq import ExecStatus, Format
from psycopg.sql import Literal
from psycopg.types.datetime import IntervalLoader
from psycopg.types.string import TextLoader

from pipecfg.column import BOOLEAN, DATE, FLOAT, INTEGER, MAX_DIGITS, TEXT, TIMESTAMP, TIMESTAMPTZ
from pipecfg.databases.column_types import ColumnType, canonical_type, decimal_type, type_parameters
from pipecfg.databases.database import FetchedColumn
from pipecfg.errors import DataError

_DTYPES: dict[str, pl.DataType] = {
    **dict.fromkeys(["int8", "oid"], INTEGER),
    "int2": pl.Int16(),
    "int4": pl.Int32(),
    "float4": pl.Float32(),
    "float8": FLOAT,
    "bool": BOOLEAN,
    "date": DATE,
    "time": pl.Time(),
    "timestamp": TIMESTAMP,
    "timestamptz": TIMESTAMPTZ,
    "interval": pl.Duration("us"),
    "bytea": pl.Binary(),
}
_FAR_DAY = r"^(-?infinity|\d{5,}-\d\d-\d\d|\d{4}-\d\d-\d\d BC)$"
_FAR_MOMENT = _FAR_DAY + r"|^(\d{5,}-\d\d-\d\d [\d:.+-]+|\d{4}-\d\d-\d\d [\d:.+-]+ BC)$"
_LITERALS = {"date": _FAR_DAY, "timestamp": _FAR_MOMENT, "timestamptz": _FAR_MOMENT, "time": "^24:00:00$"}
_INTERVAL_TEXT = r"^[^.]*[a-zA-Z:][^.]*(\.\d{1,6})?$"  # with a unit, and no fraction that would be rounded
_DAY = 86_400_000_000
_INTERVAL_STEPS = {"year": 2**63 - 1, "month": 2**63 - 1, "day": _DAY, "hour": _DAY // 24, "minute": 60_000_000}
_FIXED_LENGTHS = {"name": 63, "char": 1}
_ESCAPES = {"\\": "\\\\", "\t": "\\t", "\n": "\\n", "\r": "\\r"}
_BATCH_BYTES = 8 << 20


def column_type(base: str, name: str, money_scale: int) -> ColumnType:
    """Describe a type by its `base`, as in `pg_type`, and by its `name` with sizes, such as `numeric(6,2)`."""
    size = next(iter(type_parameters(name)), None)
    if name.endswith("[]"):
        return ColumnType(name, item=column_type(base.removeprefix("_").removesuffix("[]"), name[:-2], money_scale))
    if base == "numeric":
        scale = size and [*type_parameters(name), 0][1]
        return ColumnType(name, decimal_type(name), scale=scale, literals="^NaN$")
    if base == "money":
        return ColumnType(name, pl.Decimal(19, money_scale))
    if base == "interval":
        step = _INTERVAL_STEPS.get(name.split()[-1], 1 if size is None else 10 ** max(6 - size, 0))
        return ColumnType(name, _DTYPES[base], step=step, literals=_INTERVAL_TEXT if name == base else None)
    if base in _DTYPES:
        scale = size if base.startswith("time") else None
        return ColumnType(name, _DTYPES[base], scale=scale, literals=_LITERALS.get(base))
    return ColumnType(name, TEXT, length=size if base in ("varchar", "bpchar") else _FIXED_LENGTHS.get(base))


def register_loaders(adapters: AdaptersMap, money_scale: int) -> None:
    """Load as text each type, and each value, that Polars has no type for."""

    def money(text: str) -> Decimal:
        sign = "-" if re.search("[-(]", text) else ""
        return Decimal(sign + re.sub("[^0-9]", "", text)).scaleb(-money_scale)

    for info in adapters.types:
        if info.name not in (*_DTYPES, "numeric"):
            adapters.register_loader(info.oid, TextLoader)
    parsers: dict[str, Callable[[str], object]] = {
        "date": date.fromisoformat,
        "time": lambda text: text if text.startswith("24") else time.fromisoformat(text),
        "timestamp": datetime.fromisoformat,
        "timestamptz": lambda text: datetime.fromisoformat(text).astimezone(UTC),
        "money": money,
    }
    for name, parse in parsers.items():
        adapters.register_loader(name, _parsing_loader(parse))
    adapters.register_loader("interval", _IntervalOrTextLoader)


def _parsing_loader(parse: Callable[[str], object]) -> type[Loader]:
    """Return a loader that gives the text itself where `parse` fails, as it does for `infinity`."""

    class ParsingLoader(Loader):
        def load(self, data: Buffer) -> Any:
            text = str(data, "utf-8")
            try:
                return parse(text)
            except (ValueError, OverflowError):
                return text

    return ParsingLoader


class _IntervalOrTextLoader(IntervalLoader):
    """Loads an interval with months as text, since a month has no fixed length."""

    def load(self, data: Buffer) -> Any:
        return bytes(data).decode() if re.search(b"mon|year|infinity", data) else super().load(data)


def for_copy(name: str, values: pl.Series) -> pl.Series:
    """Return the values in a form whose text the server reads."""
    if isinstance(values.dtype, pl.List):
        return _array_text(name, values)
    if values.dtype == TEXT and values.str.contains("\0", literal=True).any():
        raise DataError(f"PostgreSQL cannot hold the NUL character in column '{name}'")
    if values.dtype == pl.Duration:  # an `interval day` column drops all but the days
        days = values.dt.total_days()
        return days.cast(TEXT) + " days " + (values.dt.total_microseconds() - days * _DAY).cast(TEXT) + " microseconds"
    return ("\\x" + values.bin.encode("hex")).alias(values.name) if values.dtype == pl.Binary else values


def copy_lines(columns: Sequence[pl.Series]) -> memoryview:
    """Spell rows in COPY's text format, which takes the server a third less time than CSV."""
    rows = pl.DataFrame(columns).cast({pl.Categorical: TEXT, pl.Enum: TEXT})
    lines = BytesIO()
    rows = rows.with_columns(pl.col(TEXT).str.replace_many(_ESCAPES))
    rows.write_csv(lines, include_header=False, separator="\t", null_value="\\N", quote_style="never")
    return lines.getbuffer()


def _array_text(name: str, lists: pl.Series) -> pl.Series:
    """Spell each list as an array, such as {"a",NULL}."""
    values = lists.filter(lists.list.len() > 0).explode()
    texts = for_copy(name, values).cast(TEXT)
    if not isinstance(values.dtype, pl.List):
        texts = '"' + texts.str.replace_all(r'["\\]', r"\$0") + '"'
    items = iter(texts.fill_null("NULL").to_list())
    arrays = [None if size is None else f"{{{','.join(islice(items, size))}}}" for size in lists.list.len()]
    return pl.Series(lists.name, arrays, TEXT)


def copy_out(
    connection: psycopg.Connection[Any], statement: str, values: Sequence[object], types: Sequence[ColumnType]
) -> Iterator[list[FetchedColumn]]:
    """Yield the columns of each batch of a SELECT's rows."""
    if values:  # COPY takes no parameters
        statement %= tuple(_constant(connection, value) for value in values)
    # The first column keeps a row that is one null from being an empty line.
    query = f"select 1, * from ({statement}\n) as wanted"
    with connection.cursor() as cursor:
        oids = [column.type_code for column in cursor.execute(f"{query} limit 0".encode()).description or ()][1:]
    loaders = [Transformer(connection).get_loader(oid, Format.TEXT) for oid in oids]
    schema = dict.fromkeys(map(str, range(len(types) + 1)), TEXT)
    for lines in _copied(connection, f"copy ({query}) to stdout (format csv)"):
        columns = pl.read_csv(lines, has_header=False, schema=schema).get_columns()[1:]
        yield [
            [None if text is None else loader.load(text.encode()) for text in texts.to_list()]
            if (parsed := parse_texts(texts, declared)) is None
            else parsed
            for texts, declared, loader in zip(columns, types, loaders, strict=True)
        ]


def _constant(connection: psycopg.Connection[Any], value: object) -> str:
    """Spell a value with the type that it has as a parameter. A bare 1.5 is no float, and `order by 1` a position."""
    oid = Transformer(connection).get_dumper(value, PyFormat.TEXT).oid
    known = connection.adapters.types.get(oid)
    name = known.regtype + "[]" * (oid == known.array_oid) if known else "unknown"
    literal = Literal(repr(value) if isinstance(value, float) else value)  # as a number, -0.0 would lose its sign
    return f"(cast({literal.as_string(connection)} as {name}))"


def _copied(connection: psycopg.Connection[Any], statement: str) -> Iterator[bytes]:
    """Yield whole rows. psycopg's own iterator takes several times as long for each."""
    wire, rows = connection.pgconn, bytearray()
    wire.send_query(statement.encode())
    with DefaultSelector() as selector:
        selector.register(wire.socket, EVENT_READ)

        def receive() -> None:
            selector.select(0.05)  # briefly, so that a timeout can interrupt
            wire.consume_input()

        while wire.flush() or wire.is_busy():
            receive()
        result = wire.get_result()
        while result and result.status == ExecStatus.COPY_OUT:
            size, row = wire.get_copy_data(1)
            if size > 0:
                rows += row
                if len(rows) > _BATCH_BYTES:
                    yield bytes(rows)
                    rows.clear()
            elif size == 0:
                receive()
            else:
                result = wire.get_result()
    wire.get_result()  # the end of the results
    if result and result.status != ExecStatus.COMMAND_OK:
        raise psycopg.errors.error_from_result(result)
    if rows:
        yield bytes(rows)


def parse_texts(texts: pl.Series, declared: ColumnType) -> pl.Series | None:
    """Return the values in their declared type; None if it is an unusual one, or does not hold them all."""
    dtype = declared.dtype and canonical_type(declared.dtype)
    if declared.name == "numeric" and not dtype and texts.count():  # as a sum is; it has the scale of its longest value
        scale = (texts.str.len_bytes() - texts.str.find(".", literal=True) - 1).max() or 0
        dtype = pl.Decimal(MAX_DIGITS, scale) if isinstance(scale, int) and scale < MAX_DIGITS else None
    if dtype == BOOLEAN:
        return texts == "t"
    if dtype in (DATE, TIMESTAMP, TIMESTAMPTZ):
        if not texts.str.contains(r"^\d{4}-[^B]*$").all():  # infinity, or a year that Python has not
            return None
        layout = "%Y-%m-%d" + " %H:%M:%S%.f" * (dtype != DATE) + "%#z" * (dtype == TIMESTAMPTZ)
        parsed = texts.str.strptime(dtype, layout, strict=False)  # type: ignore[arg-type]
    elif dtype and (dtype in (INTEGER, FLOAT, TEXT) or (dtype.is_decimal() and declared.name != "money")):
        parsed = texts.cast(dtype, strict=False)
    else:
        return None
    return parsed if parsed.null_count() == texts.null_count() else None
