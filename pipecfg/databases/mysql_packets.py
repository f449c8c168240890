"""Reads the rows of a PyMySQL result many at a time, since the driver takes several Python calls for each value.

A row is one packet: three bytes of length, one that counts the packets, and then each value as text after its length.
The driver is left to read any other packet, such as the last one, an error or a row of 16 MB, and all that follow it.
"""

from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from io import BytesIO
from struct import Struct
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray
from pymysql.converters import convert_date, convert_datetime  # type: ignore[import-untyped]

from pipecfg.column import MAX_DIGITS
from pipecfg.databases.column_types import ColumnType
from pipecfg.databases.database import Batches, FetchedColumn

_BATCH_BYTES = 4 << 20
_HEADER_BYTES, _MAX_LENGTH = 4, 0xFFFFFF
_NULL, _TWO_BYTES, _THREE_BYTES, _END = 251, 252, 253, 254  # what a length may start with; 255 starts an error
_read_start = Struct("<IB").unpack_from
# The type of what each of the driver's converters gives.
_TYPES = {int: pa.int64(), float: pa.float64(), convert_date: pa.date32(), convert_datetime: pa.timestamp("us")}
Places = NDArray[np.int64]


class _PutBack:
    """A connection's file, with the bytes that were taken from it and not used."""

    def __init__(self, unused: bytes, file: Any) -> None:
        self.unused, self.file, self.close = BytesIO(unused), file, file.close

    def read(self, size: int) -> bytes:
        data = self.unused.read(size)
        return data + self.file.read(size - len(data)) if len(data) < size else data


def read_ahead(cursor: Any, types: Sequence[ColumnType]) -> Batches:
    """Yield the columns of an unbuffered cursor's next rows. Whatever rows are left can be fetched as usual."""
    connection, converters = cursor.connection, cursor._result.converters
    file, data, is_at_end = connection._rfile, bytearray(), False
    if isinstance(file, _PutBack):  # by an earlier result
        file, data = file.file, bytearray(file.unused.read())
    try:
        while not is_at_end:
            starts, used, is_at_end = _receive(file, data)
            packets, data = data, data[used:]
            connection._next_seq_id = (connection._next_seq_id + len(starts)) % 256
            if starts:
                columns = zip(_split(packets, starts, len(types)), types, converters, strict=True)
                yield [_parse(values, declared, *converter) for values, declared, converter in columns]
    finally:
        connection._rfile = _PutBack(bytes(data), file)


def _receive(file: Any, data: bytearray) -> tuple[list[int], int, bool]:
    """Add a batch to `data`. Return where its whole rows start, where they end, and whether no row comes next."""
    starts, place = list[int](), 0
    while True:
        size = len(data)
        while place + _HEADER_BYTES < size:
            header, first = _read_start(data, place)
            length = header & _MAX_LENGTH
            if first >= _END or length == _MAX_LENGTH:
                return starts, place, True
            if (end := place + _HEADER_BYTES + length) > size:
                break
            starts.append(place)
            place = end
        if place >= _BATCH_BYTES:
            return starts, place, False
        try:
            more = file.read1(min(_BATCH_BYTES, 1 << 16))
        except OSError:  # the driver's next read fails too, and it reports the lost connection
            more = b""
        if not more:
            return starts, place, True
        data += more


def _split(packets: bytearray, starts: list[int], width: int) -> list[pa.Array]:
    """Return the bytes of each column's values."""
    octets, places, columns = np.frombuffer(packets, np.uint8), np.array(starts, np.int64) + _HEADER_BYTES, []
    for _ in range(width):
        lengths = octets[places].astype(np.int64)
        is_null = lengths == _NULL
        places += 1
        if lengths.max() >= _NULL:
            for size, rows in [(2, lengths == _TWO_BYTES), (3, lengths == _THREE_BYTES)]:
                lengths[rows] = sum(octets[places[rows] + byte].astype(np.int64) << 8 * byte for byte in range(size))
                places[rows] += size
            lengths[is_null] = 0
        columns.append(_slices(packets, places, places + lengths, is_null))
        places += lengths
    return columns


def _slices(packets: bytearray, starts: Places, ends: Places, is_null: NDArray[np.bool_]) -> pa.Array:
    """Take every other value of an array in which the gaps between the slices are values too."""
    count, offsets = len(starts), np.column_stack([starts, ends]).ravel()
    with_gaps = pa.Array.from_buffers(pa.large_binary(), 2 * count - 1, [None, *map(pa.py_buffer, (offsets, packets))])
    buffers = np.packbits(~is_null, bitorder="little"), np.arange(0, 2 * count, 2, dtype=np.int64)
    return with_gaps.take(pa.Array.from_buffers(pa.int64(), count, list(map(pa.py_buffer, buffers))))


def _parse(values: pa.Array, declared: ColumnType, encoding: str | None, convert: Any) -> FetchedColumn:
    """Return what the driver makes of these bytes. It converts a column with an odd value, such as a zero date."""
    if values.null_count == len(values):  # of no type, as those of `select null` are
        return pl.Series(dtype=pl.Null).clear(len(values))
    if encoding is None and convert is None:
        return pl.Series(values)
    kind = _TYPES.get(convert) if convert else pa.large_string()
    if convert is Decimal and isinstance(dtype := declared.dtype, pl.Decimal):
        is_short = (pl.Series(values).bin.size() <= MAX_DIGITS).all()  # or Arrow's parser could wrap around
        kind = pa.decimal128(dtype.precision, dtype.scale) if is_short else None
    with suppress(pa.ArrowInvalid):  # which is raised in place of rounding
        if kind and encoding in ("ascii", "utf8"):
            parsed = pl.Series(values.cast(pa.large_string()).cast(kind))
            if not (parsed.dtype.is_temporal() and (parsed.dt.year() == 0).any()):  # which Python has not
                return parsed
    texts = (value.decode(encoding) if encoding and value is not None else value for value in values.to_pylist())
    return [convert(text) if convert and text is not None else text for text in texts]
