"""Puts a table's values into the XML of a blank sheet.

XlsxWriter could write them, but it takes several times as long as Polars, rounds floats to 16 digits, and passes text
such as `<r>…</r>` on as XML. Text is inline here, so that the sheet needs only styles from its workbook.
"""

import re
from collections.abc import Iterator, Mapping
from datetime import date, datetime

import polars as pl

from pipecfg.errors import DataError
from pipecfg.io.formats.excel.cells import DAY, column_letters, epoch
from pipecfg.io.formats.excel.sheet import MAX_CHARACTERS, Sheet
from pipecfg.tables.columns import FLOAT, TEXT

STYLED_CELL = re.compile(r'<c r="([A-Z]+)(\d+)" s="(\d+)"')

_DIGITS = 15  # that Excel keeps of a number
_BATCH_CELLS = 200_000
_TEXT_TYPES = (TEXT, pl.Categorical, pl.Enum)
_UNWRITABLE = [*range(9), 11, 12, *range(14, 32), 0xFFFE, 0xFFFF]
_ESCAPES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "\r": "&#13;"} | {chr(n): f"_x{n:04X}_" for n in _UNWRITABLE}
_ROW = pl.col("row").cast(TEXT)


def sheet_xml(sheet: Sheet, blank: str, from_1904: bool) -> Iterator[str]:
    """Yield the XML in chunks. Each column takes the style of its first empty cell in `blank`."""
    columns = {column_letters(number): name for number, name in enumerate(sheet.columns, 1)}
    defaults = " ".join(letter for letter, name in columns.items() if sheet.columns[name].is_default)
    texts = " ".join(letter for letter, dtype in zip(columns, sheet.rows.dtypes, strict=True) if dtype in _TEXT_TYPES)
    rows_written = f"rows {sheet.header_row} to {sheet.last_row}"
    mark = f"<!--pipecfg wrote {rows_written}, with default formats in {defaults}, text in {texts}-->"
    xml = _with_labels(blank, sheet, columns).replace("<sheetData", f"{mark}<sheetData", 1)
    if sheet.rows.is_empty():
        yield xml
        return
    start = xml.index(f'<row r="{sheet.header_row + 1}"')
    end = xml.index("</row>", xml.index(f'<row r="{sheet.last_row}"')) + len("</row>")
    styles = {letter: style for letter, _, style in STYLED_CELL.findall(xml, start, end)}
    rows = pl.DataFrame(dict(zip(columns, sheet.rows, strict=True))).with_row_index("row", sheet.header_row + 1)
    _check_values(sheet, rows, columns)
    cells = [
        pl.concat_str(
            pl.lit(f'<c r="{letter}'),
            _ROW,
            pl.lit(f'" s="{styles.get(letter, 0)}"'),
            _cell(pl.col(letter), dtype, from_1904),
        )
        for letter, dtype in zip(columns, sheet.rows.dtypes, strict=True)
    ]
    line = pl.concat_str(pl.lit('<row r="'), _ROW, pl.lit('">'), *cells, pl.lit("</row>"), ignore_nulls=True)
    yield xml[:start]
    for batch in rows.iter_slices(_BATCH_CELLS // len(columns)):
        yield batch.select(line.str.join("")).item()
    yield xml[end:]


def _with_labels(xml: str, sheet: Sheet, columns: Mapping[str, str]) -> str:
    """Fill in the title, the names, and the word beside the totals."""
    labels = {f"{letter}{sheet.header_row}": name for letter, name in columns.items()}
    if sheet.layout.title:
        labels["A1"] = sheet.layout.title
    free = [letter for letter, name in columns.items() if name not in sheet.layout.totals]
    if sheet.has_totals and free:
        labels[f"{free[0]}{sheet.last_row + 1}"] = "Total"
    texts = pl.Series("text", list(labels.values()), TEXT).to_frame().select(_inline(pl.col("text"))).to_series()
    filled = dict(zip(labels, texts, strict=True))
    return re.sub(r'(<c r="(\w+)" s="\d+")/>', lambda cell: cell[1] + filled.get(cell[2], "/>"), xml)


def _check_values(sheet: Sheet, rows: pl.DataFrame, columns: Mapping[str, str]) -> None:
    for letter, name in columns.items():
        values = rows[letter]
        if values.dtype.is_float():
            unfit, problem = ~values.is_finite(), "NaN or infinity; make it null or text first"
        elif values.dtype == TEXT and (values.str.len_bytes() > MAX_CHARACTERS).any():
            length = values.str.len_chars() + values.str.count_matches("[\U00010000-\U0010ffff]")  # these count twice
            unfit, problem = length > MAX_CHARACTERS, f"more than {MAX_CHARACTERS:,} characters; write CSV or Parquet"
        elif name in sheet.layout.totals:
            unfit = ~rows.select(has_few_digits(pl.col(letter))).to_series()
            problem = f"more than {_DIGITS} digits of a number that is to be summed; round it, or `cast` it to float"
        else:
            continue
        if unfit.any():
            row = rows["row"].filter(unfit)[0]
            raise DataError(f"sheet '{sheet.name}', row {row}, column '{name}': a cell cannot hold {problem}")


def _cell(value: pl.Expr, dtype: pl.DataType, from_1904: bool) -> pl.Expr:
    """Return the XML that follows a cell's address. A value that would change as a number goes in as text."""
    if dtype == pl.Boolean:
        return pl.format(' t="b"><v>{}</v></c>', value.cast(pl.Int8))
    if dtype.is_float():
        return pl.format("><v>{}</v></c>", value)
    if dtype.is_numeric():
        number = text = value.cast(TEXT)
        fits = has_few_digits(value)
    elif dtype in (pl.Date, pl.Datetime):
        ticks = value.dt.epoch("ms") + (datetime(1970, 1, 1) - epoch(from_1904)).days * DAY
        number, text = ticks.cast(FLOAT) / DAY, value.dt.to_string("iso")
        # Programs disagree about the days before March 1900.
        fits = value.dt.date().is_between(date(1904, 1, 2) if from_1904 else date(1900, 3, 1), date.max)
        if isinstance(dtype, pl.Datetime):
            fits &= (value.dt.nanosecond() % 10**6 == 0) & (dtype.time_zone is None)
    elif dtype in (pl.Time, pl.Duration):
        span = value.cast(pl.Duration("ns")) if dtype == pl.Time else value
        number, text = span.dt.total_milliseconds().cast(FLOAT) / DAY, value.dt.to_string("iso")
        fits = (number >= 0) & (span == pl.duration(milliseconds=span.dt.total_milliseconds()))
    else:
        return _inline(value.cast(TEXT))
    return pl.when(fits).then(pl.format("><v>{}</v></c>", number)).otherwise(_inline(text))


def has_few_digits(number: pl.Expr) -> pl.Expr:
    digits = number.cast(TEXT).str.replace(r"(\.[0-9]*?)0*$", "${1}").str.replace_all("[-.]", "")
    return digits.str.strip_chars_start("0").str.len_bytes() <= _DIGITS


def _inline(text: pl.Expr) -> pl.Expr:
    escaped = text.str.replace_all("_(x[0-9A-Fa-f]{4})", "_x005F_${1}").str.replace_many(_ESCAPES)
    return pl.format(' t="inlineStr"><is><t xml:space="preserve">{}</t></is></c>', escaped)
