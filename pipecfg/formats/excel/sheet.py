"""A table as a sheet: where its rows stand, each column's format, width and total, and the XML of its values.

XlsxWriter could write the values, but it takes several times as long as Polars, rounds floats to 16 digits, and passes
text such as `<r>…</r>` on as XML. Text is inline here, so that the sheet needs only styles from its workbook.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import date, datetime
from functools import cached_property
from typing import NamedTuple
from unicodedata import east_asian_width

import polars as pl

from pipecfg.column import FLOAT, TEXT, type_name
from pipecfg.errors import DataError
from pipecfg.formats.charts import NO_VALUE
from pipecfg.formats.excel.cells import DAY, column_letters, epoch
from pipecfg.formats.excel.number_formats import default_format, show_date, show_number, suits
from pipecfg.formats.options import Layout
from pipecfg.spec.scalars import as_text
from pipecfg.text import truncate

MAX_ROWS, MAX_COLUMNS, MAX_CHARACTERS = 1_048_576, 16_384, 32_767
_MIN_WIDTH, _MAX_WIDTH, _MAX_LABEL = 10, 60, 200

STYLED_CELL = re.compile(r'<c r="([A-Z]+)(\d+)" s="(\d+)"')

_DIGITS = 15  # that Excel keeps of a number
_BATCH_CELLS = 200_000
_TEXT_TYPES = (TEXT, pl.Categorical, pl.Enum)
_UNWRITABLE = [*range(9), 11, 12, *range(14, 32), 0xFFFE, 0xFFFF]
_ESCAPES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "\r": "&#13;"} | {chr(n): f"_x{n:04X}_" for n in _UNWRITABLE}
_ROW = pl.col("row").cast(TEXT)


class OldColumn(NamedTuple):
    """How a column looked in the sheet that is being replaced. Styles are that workbook's numbers."""

    width: float | None = None
    format: str | None = None
    style: int = 0
    header_style: int = 0
    hidden: bool = False


class Column(NamedTuple):
    values: pl.Series
    format: str
    is_default: bool  # nobody chose the format
    width: float
    total: float | None
    old: OldColumn


class Group(NamedTuple):
    """Rows that stand together above their subtotal."""

    label: str
    start: int  # in the table, from 0
    height: int


@dataclass(frozen=True)
class Sheet:
    name: str
    rows: pl.DataFrame
    layout: Layout = field(default_factory=Layout)
    old: Mapping[str, OldColumn] = field(default_factory=dict)
    hidden: bool = False

    def __post_init__(self) -> None:
        check_columns(self.rows.schema)
        if self.layout.subtotals is not None:  # each group is gathered where its first row stands
            places = self.rows[self.layout.subtotals].alias("key").to_frame().with_row_index()
            order = places.select(pl.arg_sort_by(pl.col("index").min().over("key"), "index")).to_series()
            object.__setattr__(self, "rows", self.rows[order])
        check_height(self.name, self.rows.height + len(self.groups), self.layout)

    @cached_property
    def groups(self) -> list[Group]:
        if self.layout.subtotals is None:
            return []
        runs = self.rows[self.layout.subtotals].alias("").rle().struct.unnest()
        return [
            Group(f"{NO_VALUE if value is None else truncate(as_text(value), _MAX_LABEL)} total", end - height, height)
            for (height, value), end in zip(runs.iter_rows(), runs["len"].cum_sum(), strict=True)
        ]

    @property
    def header_row(self) -> int:
        """Return the row of the names. Rows count from 1."""
        return 3 if self.layout.title else 1

    @property
    def last_row(self) -> int:
        """Return the last row above any totals, which may be that of a subtotal."""
        return self.header_row + self.rows.height + len(self.groups)

    @property
    def has_totals(self) -> bool:
        return bool(self.layout.totals and self.rows.height)

    def sum_formula(self, letter: str, first: int, last: int) -> str:
        """Return a sum that skips subtotals. With 109 it follows the filter; with 9 it counts folded rows too."""
        return f"SUBTOTAL({9 if self.groups else 109},{letter}{first}:{letter}{last})"

    @cached_property
    def columns(self) -> dict[str, Column]:
        # Polars would take a name such as ^a$ for a pattern.
        return {values.name: self._column(values.name, values.alias("")) for values in self.rows}

    def _column(self, name: str, values: pl.Series) -> Column:
        old = self.old.get(name, OldColumn())
        kept = old.format if old.format and suits(old.format, values.dtype) else None
        chosen = self.layout.formats.get(name, kept)
        format = chosen or default_format(name, values)
        total = _total(values) if name in self.layout.totals else None
        shown = _shown_width(values, format, total)
        if name == self.layout.subtotals:
            shown = max([shown, *(_text_width(group.label) + 1 for group in self.groups)])
        width: float
        if old.width is None:
            width = min(max(shown + 2, _text_width(name) + 5, _MIN_WIDTH), _MAX_WIDTH)  # with the filter's button
        else:  # a number or date without room would show as ####
            width = max(old.width, shown * (values.dtype.is_numeric() or values.dtype.is_temporal()))
        return Column(values, format, chosen is None, width, total, old)


def check_columns(columns: Mapping[str, pl.DataType]) -> None:
    if len(columns) > MAX_COLUMNS:
        raise DataError(f"a sheet holds {MAX_COLUMNS:,} columns, not {len(columns):,}; write CSV or Parquet")
    for name, dtype in columns.items():
        if dtype.is_nested() or dtype in (pl.Binary, pl.Object):
            raise DataError(f"a sheet cannot hold '{name}', which is {type_name(dtype)}; write JSON or Parquet")
        if len(name.encode("utf-16-le")) > 2 * MAX_CHARACTERS:
            raise DataError(f"the name of column '{name[:20]}…' has over {MAX_CHARACTERS:,} characters")


def check_height(sheet: str, height: int, layout: Layout) -> None:
    if height + 1 + 2 * bool(layout.title) + bool(layout.totals) > MAX_ROWS:
        raise DataError(
            f"sheet '{sheet}' holds {MAX_ROWS:,} rows with its header, and the table has {height:,}; "
            "write CSV or Parquet"
        )


def _text_width(text: str) -> int:
    return len(text) if text.isascii() else sum(1 + (east_asian_width(letter) in "WF") for letter in text)


def _total(values: pl.Series) -> float:
    numbers = values.drop_nulls()
    if numbers.dtype.is_float():  # a float32 is the decimal that it prints as
        numbers = numbers.cast(TEXT).cast(FLOAT) if numbers.dtype == pl.Float32 else numbers
        return math.fsum(numbers.filter(numbers.is_finite()))
    return float(sum(numbers))


def _shown_width(values: pl.Series, format: str, total: float | None) -> int:
    """Return the number of characters that the widest value takes."""
    if values.dtype.is_numeric():
        ends = [float(end) for end in (values.min(), values.max(), total) if end is not None]  # type: ignore[arg-type]
        return max((len(show_number(end, format)) for end in ends), default=0)
    if values.dtype.is_temporal():
        is_text = isinstance(values.dtype, pl.Datetime) and values.dtype.time_zone
        return 32 if is_text else len(show_date(datetime(2000, 9, 27, 22), format))
    texts = values.cast(TEXT).drop_nulls()
    return max(map(_text_width, texts.gather(texts.str.len_bytes().arg_sort().tail(20))), default=0)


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
    styled = STYLED_CELL.findall(xml, start, end)
    styles = {letter: style for letter, _, style in reversed(styled)}
    rows = pl.DataFrame(dict(zip(columns, sheet.rows, strict=True))).with_row_index("row", sheet.header_row + 1)
    below = pl.repeat(None, rows.height, dtype=TEXT, eager=True)
    if sheet.groups:
        assert sheet.layout.subtotals is not None
        rows = rows.with_columns(pl.col("row") + sheet.rows[sheet.layout.subtotals].alias("").rle_id())
    _check_values(sheet, rows, columns)
    if sheet.groups:
        subtotals = _subtotal_rows(sheet, columns, {letter: style for letter, _, style in styled})
        below.scatter([group.start + group.height - 1 for group in sheet.groups], list(subtotals))
    cells = [
        pl.concat_str(
            pl.lit(f'<c r="{letter}'),
            _ROW,
            pl.lit(f'" s="{styles.get(letter, 0)}"'),
            _cell(pl.col(letter), dtype, from_1904),
        )
        for letter, dtype in zip(columns, sheet.rows.dtypes, strict=True)
    ]
    opening = pl.lit('<row r="'), _ROW, pl.lit('" outlineLevel="1">' if sheet.groups else '">')
    line = pl.concat_str(*opening, *cells, pl.lit("</row>"), pl.col("below"), ignore_nulls=True)
    yield xml[:start]
    for batch in rows.with_columns(below=below).iter_slices(_BATCH_CELLS // len(columns)):
        yield batch.select(line.str.join("")).item()
    yield xml[end:]


def _subtotal_rows(sheet: Sheet, columns: Mapping[str, str], styles: Mapping[str, str]) -> Iterator[str]:
    """Yield the XML of the row below each group."""
    labels = _inline_texts([group.label for group in sheet.groups])
    for number, (group, label) in enumerate(zip(sheet.groups, labels, strict=True)):
        first = sheet.header_row + 1 + group.start + number
        row, cells = first + group.height, []
        for letter, name in columns.items():
            content = label if name == sheet.layout.subtotals else "/>"
            if name in sheet.layout.totals:
                total = _total(sheet.columns[name].values.slice(group.start, group.height))
                content = f"><f>{sheet.sum_formula(letter, first, row - 1)}</f><v>{total!r}</v></c>"
            cells.append(f'<c r="{letter}{row}" s="{styles[letter]}"{content}')
        yield f'<row r="{row}">{"".join(cells)}</row>'


def _inline_texts(texts: list[str]) -> pl.Series:
    return pl.Series("text", texts, TEXT).to_frame().select(_inline(pl.col("text"))).to_series()


def _with_labels(xml: str, sheet: Sheet, columns: Mapping[str, str]) -> str:
    """Fill in the title, the names, and the word beside the totals."""
    labels = {f"{letter}{sheet.header_row}": name for letter, name in columns.items()}
    if sheet.layout.title:
        labels["A1"] = sheet.layout.title
    free = [letter for letter, name in columns.items() if name not in sheet.layout.totals]
    if sheet.has_totals and free:
        free.sort(key=lambda letter: columns[letter] != sheet.layout.subtotals)
        labels[f"{free[0]}{sheet.last_row + 1}"] = "Total"
    filled = dict(zip(labels, _inline_texts(list(labels.values())), strict=True))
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
