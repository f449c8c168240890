"""Writes a table as the XML of a sheet. Text is inline, so that the sheet needs only styles from its workbook."""

import re
from collections.abc import Iterator, Mapping
from datetime import date, datetime

import polars as pl

from pipecfg.errors import DataError
from pipecfg.io.formats.excel.cells import DAY, column_letters, epoch
from pipecfg.tables.columns import FLOAT, TEXT, type_name

MAIN = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
MAX_ROWS, MAX_COLUMNS, MAX_CHARACTERS = 1_048_576, 16_384, 32_767
HEADER = "header"
FORMATS = {"integer": "0", "date": "yyyy-mm-dd", "timestamp": "yyyy-mm-dd hh:mm:ss", "clock": "[hh]:mm:ss"}

_DIGITS = 15  # that Excel keeps of a number
_BATCH_CELLS = 200_000
_UNWRITABLE = [*range(9), 11, 12, *range(14, 32), 0xFFFE, 0xFFFF]
_ESCAPES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "\r": "&#13;"} | {chr(n): f"_x{n:04X}_" for n in _UNWRITABLE}
_FROZEN = (
    '<sheetViews><sheetView workbookViewId="0">'
    '<pane ySplit="1" topLeftCell="A2" activePane="bottomLeft" state="frozen"/></sheetView></sheetViews>'
)
_ROW = pl.col("row").cast(TEXT)


def check_columns(columns: Mapping[str, pl.DataType]) -> None:
    if len(columns) > MAX_COLUMNS:
        raise DataError(f"a sheet holds {MAX_COLUMNS:,} columns, not {len(columns):,}; write CSV or Parquet")
    for name, dtype in columns.items():
        if dtype.is_nested() or dtype in (pl.Binary, pl.Object):
            raise DataError(f"a sheet cannot hold '{name}', which is {type_name(dtype)}; write JSON or Parquet")
        if len(name.encode("utf-16-le")) > 2 * MAX_CHARACTERS:
            raise DataError(f"the name of column '{name[:20]}…' has over {MAX_CHARACTERS:,} characters")


def sheet_xml(sheet: str, rows: pl.LazyFrame, styles: Mapping[str, int], from_1904: bool) -> Iterator[str]:
    """Yield the XML in chunks. `styles` has the workbook's style number for HEADER and for each of FORMATS."""
    schema = rows.collect_schema()
    check_columns(schema)
    height = rows.select(pl.len()).collect().item()
    if height >= MAX_ROWS:
        raise DataError(
            f"sheet '{sheet}' holds {MAX_ROWS:,} rows with its header, and the table has {height:,}; "
            "write CSV or Parquet"
        )
    columns = {column_letters(number): name for number, name in enumerate(schema, 1)}
    rows = rows.rename({name: letter for letter, name in columns.items()})
    names = pl.DataFrame({"name": list(schema)}, {"name": TEXT}).select(_inline(pl.col("name"))).to_series()
    header = (f'<c r="{letter}1" s="{styles[HEADER]}"{name}' for letter, name in zip(columns, names, strict=True))
    yield f'<?xml version="1.0" encoding="UTF-8" standalone="yes"?>\n<worksheet xmlns="{MAIN}">'
    yield f'<dimension ref="A1:{column_letters(len(columns) or 1)}{height + 1}"/>{_FROZEN}'
    yield f'{_widths(rows.head(1000).collect(), list(schema))}<sheetData><row r="1">{"".join(header)}</row>'
    cells = [
        pl.concat_str(pl.lit(f'<c r="{letter}'), _ROW, pl.lit('"'), _cell(pl.col(letter), dtype, styles, from_1904))
        for letter, dtype in zip(columns, schema.dtypes(), strict=True)
    ]
    line = pl.concat_str(pl.lit('<row r="'), _ROW, pl.lit('">'), *cells, pl.lit("</row>"), ignore_nulls=True)
    size = _BATCH_CELLS // (len(columns) or 1)
    for start in range(0, height, size * 10):
        for batch in rows.slice(start, size * 10).collect().with_row_index("row", start + 2).iter_slices(size):
            _check_values(sheet, batch, columns)
            yield batch.select(line.str.join("")).item()
    yield "</sheetData></worksheet>"


def _check_values(sheet: str, batch: pl.DataFrame, columns: Mapping[str, str]) -> None:
    for letter, name in columns.items():
        values = batch[letter]
        if values.dtype.is_float():
            unfit, problem = ~values.is_finite(), "NaN or infinity; make it null or text first"
        elif values.dtype == TEXT and (values.str.len_bytes() > MAX_CHARACTERS).any():
            length = values.str.len_chars() + values.str.count_matches("[\U00010000-\U0010ffff]")  # these count twice
            unfit, problem = length > MAX_CHARACTERS, f"more than {MAX_CHARACTERS:,} characters; write CSV or Parquet"
        else:
            continue
        if unfit.any():
            row = batch["row"].filter(unfit)[0]
            raise DataError(f"sheet '{sheet}', row {row}, column '{name}': a cell cannot hold {problem}")


def _cell(value: pl.Expr, dtype: pl.DataType, styles: Mapping[str, int], from_1904: bool) -> pl.Expr:
    """Return the XML that follows a cell's address. A value that would change as a number goes in as text."""
    if dtype == pl.Boolean:
        return pl.format(' t="b"><v>{}</v></c>', value.cast(pl.Int8))
    if dtype.is_float():
        return pl.format("><v>{}</v></c>", value)
    if dtype.is_numeric():
        number = text = value.cast(TEXT)
        digits = text.str.replace(r"(\.[0-9]*?)0*$", "${1}").str.replace_all("[-.]", "").str.strip_chars_start("0")
        fits, style = digits.str.len_bytes() <= _DIGITS, styles["integer"] if dtype.is_integer() else 0
    elif dtype in (pl.Date, pl.Datetime):
        ticks = value.dt.epoch("ms") + (datetime(1970, 1, 1) - epoch(from_1904)).days * DAY
        number, text = ticks.cast(FLOAT) / DAY, value.dt.to_string("iso")
        # Programs disagree about the days before March 1900.
        fits = value.dt.date().is_between(date(1904, 1, 2) if from_1904 else date(1900, 3, 1), date.max)
        if isinstance(dtype, pl.Datetime):
            fits &= (value.dt.nanosecond() % 10**6 == 0) & (dtype.time_zone is None)
        style = styles["date" if dtype == pl.Date else "timestamp"]
    elif dtype in (pl.Time, pl.Duration):
        span = value.cast(pl.Duration("ns")) if dtype == pl.Time else value
        number, text = span.dt.total_milliseconds().cast(FLOAT) / DAY, value.dt.to_string("iso")
        fits = (number >= 0) & (span == pl.duration(milliseconds=span.dt.total_milliseconds()))
        style = styles["clock"]
    else:
        return _inline(value.cast(TEXT))
    return pl.when(fits).then(pl.format(f' s="{style}"><v>{{}}</v></c>', number)).otherwise(_inline(text))


def _inline(text: pl.Expr) -> pl.Expr:
    escaped = text.str.replace_all("_(x[0-9A-Fa-f]{4})", "_x005F_${1}").str.replace_many(_ESCAPES)
    return pl.format(' t="inlineStr"><is><t xml:space="preserve">{}</t></is></c>', escaped)


def _widths(first_rows: pl.DataFrame, names: list[str]) -> str:
    widths = []
    for number, (name, values) in enumerate(zip(names, first_rows, strict=True), 1):
        texts = (values.dt.to_string("iso") if values.dtype.is_temporal() else values.cast(TEXT)).drop_nulls()
        longest = max(len(re.sub(r"(:\d\d)\.0+$", r"\1", text)) for text in [name, *texts.unique()])
        widths.append(f'<col min="{number}" max="{number}" width="{min(max(longest + 3, 10), 60)}" customWidth="1"/>')
    return f"<cols>{''.join(widths)}</cols>" if widths else ""
