"""Reads a worksheet and the shared strings with the compiled scanner, a block of XML at a time."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, NamedTuple

import polars as pl

from pipecfg.formats.excel.cells import CELL_SCHEMA, Kind
from pipecfg.formats.scans import map_ahead
from pipecfg.scanner import scan_cells, scan_strings

BLOCK_BYTES = 4 << 20

_OTHER_ENCODING = re.compile(rb"(?i)<\?xml[^>]*encoding\s*=\s*.(?!utf-8)")
_SCANNED = {
    "row": pl.Int32,
    "column": pl.Int32,
    "kind": pl.Int8,
    "number": pl.Int32,
    "formula": pl.Boolean,
    "text": pl.String,
}
_SHARED = 4  # the scanner's kind for a shared string; its others are those of `Kind`

Formatted = Callable[[pl.Series, pl.Series], tuple[pl.Series, pl.Series]]  # of numbers and styles: texts and kinds


class GaveUp(Exception):
    """The XML is not as spreadsheet programs write it, or there is no scanner."""


class ScannedSheet(NamedTuple):
    listed: pl.DataFrame  # row by row
    blank_formulas: pl.DataFrame  # the rows and columns of all formulas, if none has a value other than 0
    other_xml: bytes  # all but the rows, and any of those that may hold subtotals


def scan_shared_strings(stream: IO[bytes]) -> pl.Series:
    texts = [pl.Series(dtype=pl.String)]
    for found in map_ahead(scan_strings, _blocks(stream, b"sst", b"</si>", [])):
        if found is None:
            raise GaveUp
        texts.append(found)
    return pl.concat(texts, rechunk=True)


def scan_sheet(stream: IO[bytes], strings: pl.Series, styles: bytes, formatted: Formatted) -> ScannedSheet:
    """`styles` has a byte for each style, which is 1 if even its whole numbers have to be `formatted`."""
    listed, other_xml = [pl.DataFrame(schema=CELL_SCHEMA)], list[bytes]()
    formulas, are_blank, last_row = [listed[0].select("row", "column")], True, 0
    blocks = _blocks(stream, b"sheetData", b"</row>", other_xml)
    for cells, kept in map_ahead(partial(_scan_rows, strings, styles, formatted), blocks):
        other_xml.append(kept)
        if cells.is_empty():
            continue
        if cells["row"][0] <= last_row:
            raise GaveUp
        last_row = cells["row"][-1]
        if are_blank and cells["formula"].any():
            formulas.append(cells.filter("formula").select("row", "column"))
            are_blank = cells.filter("formula")["is_blank"].all()
        listed.append(cells.select(*CELL_SCHEMA).filter(cells["text"].str.len_bytes() > 0))
    return ScannedSheet(pl.concat(listed), pl.concat(formulas if are_blank else formulas[:1]), b"".join(other_xml))


def _scan_rows(strings: pl.Series, styles: bytes, formatted: Formatted, xml: bytes) -> tuple[pl.DataFrame, bytes]:
    if (found := scan_cells(xml, styles)) is None:
        raise GaveUp
    row, column, kind, number, formula, text = pl.DataFrame(dict(zip(_SCANNED, found, strict=True)), _SCANNED)
    is_blank = formula
    if formula.any():
        is_false = (kind == Kind.PLAIN) & (text == "false")  # which is stored as 0
        is_blank = text.str.strip_chars().is_in(["0", ""]) | is_false | (kind == Kind.UNCALCULATED)
    shared, numbers = (kind == _SHARED).arg_true(), (kind == Kind.NUMBER).arg_true()
    if ((indexes := number.gather(shared)) >= len(strings)).any():
        raise GaveUp
    texts, kinds = formatted(text.gather(numbers), number.gather(numbers))
    text = text.scatter(numbers, texts).scatter(shared, strings.gather(indexes))
    kind = kind.scatter(numbers, kinds).scatter(shared, Kind.STRING)
    may_have_totals = (formula.any() and b"SUBTOTAL(" in xml) or b'outlineLevel="1"' in xml
    return pl.DataFrame([row, column, text, kind, formula, is_blank.alias("is_blank")]), xml * may_have_totals


def _blocks(stream: IO[bytes], element: bytes, item_end: bytes, outside: list[bytes]) -> Iterator[bytes]:
    """Yield the content of an element in blocks of whole items. Add the XML before and after it to `outside`."""
    rest = stream.read(BLOCK_BYTES)
    if _OTHER_ENCODING.search(rest, 0, 200) or not (start := re.search(rb"<%b(?:\s[^>]*)?(?<!/)>" % element, rest)):
        raise GaveUp
    outside.append(rest[: start.end()])
    rest = rest[start.end() :]
    while more := stream.read(BLOCK_BYTES):
        if item_end not in more and item_end not in rest:
            more += stream.read()  # which is not copied again for each block
        elif (cut := rest.rfind(item_end)) >= 0:
            yield rest[: cut + len(item_end)]
            rest = rest[cut + len(item_end) :]
        rest += more
    items, closing, after = rest.rpartition(b"</%b>" % element)
    if not closing:
        raise GaveUp
    outside.append(closing + after)
    yield items
