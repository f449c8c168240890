"""Reads the cells of xlsx, xlsb and ods files with fastexcel, and takes from their XML what it leaves out."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property
from string import ascii_uppercase, digits
from typing import TYPE_CHECKING, cast
from xml.etree import ElementTree
from zipfile import ZipFile

import polars as pl

from pipecfg.errors import DataError
from pipecfg.formats.excel.cells import (
    CELL_SCHEMA,
    WRITTEN_MARK,
    Area,
    Cells,
    Kind,
    Workbook,
    cell_range,
    check_extent,
    column_letters,
    format_number,
)
from pipecfg.formats.excel.number_formats import BUILT_IN, formatter_of
from pipecfg.formats.excel.package import XlsxPackage, explain_damage, stale_cells

if TYPE_CHECKING:
    from fastexcel import DType, ExcelSheet

_ERRORS = {"Div0": "#DIV/0!", "NA": "#N/A", "Name": "#NAME?", "Null": "#NULL!", "Num": "#NUM!", "Ref": "#REF!"}

_PREFIX = "(?:[A-Za-z0-9]+:)?"
_CELL, _VALUE = rf"<{_PREFIX}c\s[^>/]*>\s*", rf"<{_PREFIX}v(?:\s[^>/]*)?>"
_FORMULA = rf"<{_PREFIX}f(?:\s[^>]*)?(?:/>|>[^<]*</{_PREFIX}f>)\s*"
_ADDRESSED = r'\sr="[A-Z]{1,3}[0-9]+"'
_STRING_CELL = rf'<{_PREFIX}c\s(?:[^>]*\s)?t="(?:s|str|inlineStr)"[^>]*'

_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


class FastexcelWorkbook(Workbook):
    def __init__(self, label: str, content: bytes) -> None:
        import fastexcel

        self._label = label
        with self._explain_errors():
            self._book = fastexcel.read_excel(content)
        self.names = self._book.sheet_names

    def is_visible(self, name: str) -> bool:
        with self._explain_errors():
            return self._book.load_sheet(name, header_row=None, n_rows=0).visible == "visible"

    def cells(self, name: str) -> Cells:
        # As text, numbers are rounded to nine places; as numbers, the text 12 is 12; as booleans, all text is null.
        cells = self._texts(name)
        for kind, dtype in (("float", pl.Float64()), ("boolean", pl.Boolean())):
            with self._explain_errors():
                sheet = self._book.load_sheet(name, header_row=None, skip_rows=0, dtypes=cast("DType", kind))
                values = _grid_to_cells(sheet.to_polars(), _first_column(sheet), kind, dtype)
            cells = cells.join(values, on=["row", "column"], how="left", maintain_order="left")
        found = [(row, column, *_cell_text(*values)) for row, column, *values in cells.iter_rows()]
        return Cells(pl.DataFrame(found, CELL_SCHEMA, orient="row"))

    def _texts(self, name: str) -> pl.DataFrame:
        with self._explain_errors():
            sheet = self._book.load_sheet(name, header_row=None, skip_rows=0, dtypes="string")
            check_extent(f"{self._label}, sheet '{name}'", sheet.height, sheet.width)
            texts, errors = sheet.to_arrow_with_errors()
        left = _first_column(sheet)
        listed = _grid_to_cells(pl.DataFrame(texts), left, "text", pl.String()).filter(pl.col("text") != "")
        failed = [
            (error.position[0] + 1, error.position[1] + left, _ERRORS.get(match[1], "#VALUE!"))
            for error in (errors.errors if errors else ())
            if (match := re.search(r"Error\((\w+)\)", error.detail))
        ]
        return pl.concat([listed, pl.DataFrame(failed, listed.schema, orient="row")])

    @contextmanager
    def _explain_errors(self) -> Iterator[None]:
        from fastexcel import FastExcelError

        try:
            yield
        except BaseException as error:
            if not isinstance(error, FastExcelError) and type(error).__name__ != "PanicException":
                raise
            cause = str(error).partition("\n")[0]
            raise DataError(f"{self._label} is damaged, protected by a password, or no workbook ({cause})") from error


def _first_column(sheet: "ExcelSheet") -> int:
    """Return the number of the sheet's first column, since fastexcel leaves out the empty ones before it."""
    return next((column.absolute_index + 1 for column in sheet.selected_columns), 1)


def _grid_to_cells(grid: pl.DataFrame, left: int, name: str, dtype: pl.DataType) -> pl.DataFrame:
    """Turn a grid into a list of cells, each with its row and column."""
    rows = pl.int_range(1, grid.height + 1, dtype=pl.Int32, eager=True)
    schema = {"row": pl.Int32(), "column": pl.Int32(), name: dtype}
    columns = (
        pl.DataFrame({"row": rows, "column": position, name: cells}, schema)
        for position, cells in enumerate(grid, left)
    )
    return pl.concat([pl.DataFrame(schema=schema), *columns]).drop_nulls(name)


def _cell_text(text: str, number: float | None, as_boolean: bool | None) -> tuple[str, int]:
    if number is not None and as_boolean is not None:
        return (text, Kind.PLAIN) if text in ("true", "false") else (format_number(number), Kind.NUMBER)
    if re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(\.\d+)?", text):
        return re.sub("^(1899-12-31|1904-01-01) | 00:00:00$", "", text), Kind.PLAIN  # a bare time falls on day 0
    return text, Kind.STRING


class XlsxWorkbook(FastexcelWorkbook):
    def __init__(self, label: str, content: bytes, package: XlsxPackage) -> None:
        super().__init__(label, content)
        self._package = package
        self.names = [name for name, tab in package.tabs.items() if tab.link.kind == "worksheet"]
        self._formats = self._custom_formats()
        formatters = {style: formatter_of(code, package.from_1904) for style, code in self._formats.items()}
        self._formatters = {style: formatter for style, formatter in formatters.items() if formatter}
        self._stale = stale_cells(package)
        # Such a workbook was last saved by a library, which may have put 0 for the result of every formula.
        self._saved_by_library = package.book.find("{*}calcPr[@calcId='124519'][@fullCalcOnLoad='1']") is not None

    def is_visible(self, name: str) -> bool:
        return self._package.tabs[name].visible

    def tables(self) -> dict[str, tuple[str, Area, bool]]:
        """Return each Excel table's sheet, its cells and whether it has a header, by its name."""
        with explain_damage(self._label):
            return {
                table.get("displayName", ""): (
                    name,
                    cell_range(table.attrib["ref"]),
                    table.get("headerRowCount") != "0",
                )
                for name in self.names
                for table in self._package.tables(name)
            }

    def cells(self, name: str) -> Cells:
        place = f"{self._label}, sheet '{name}'"
        with explain_damage(place), self._package.open(self._package.tabs[name].link.part) as stream:
            xml = pl.Series([stream.read()]).cast(pl.String, strict=False)
            if xml.has_nulls():
                raise ValueError("its XML is not UTF-8")
            if xml.str.contains(r'\sr="(?:[A-Z]{2,3}[0-9]|[A-Z][0-9]{7})').item():  # fastexcel would fill the gaps
                corner = _find_all(xml, f"{_ADDRESSED}[^>/]*>").select(_cell_position()).max().fill_null(0)
                check_extent(place, *corner.row(0))
            areas = _find_all(xml, rf"<{_PREFIX}mergeCell\s[^>]*>").select(_attribute("ref", pl.col("xml")))
            merges = [cell_range(area) for area in areas.to_series().drop_nulls()]
            exact, totals = self._cells_from_xml(xml), self._totals(name) or _subtotals(xml)
            mark = WRITTEN_MARK.match(xml.str.extract(WRITTEN_MARK.pattern, 0).item() or "")
            strings = _find_all(xml, _STRING_CELL).select(_cell_position()).drop_nulls()
        if exact["row"].has_nulls():  # some programs leave out the addresses of cells
            if (exact["kind"] == Kind.UNCALCULATED).any():
                raise DataError(f"{place} has a formula without a saved value; recalculate the workbook and save it")
            return Cells(super().cells(name).listed, merges, totals)
        others = self._texts(name).join(exact, on=["row", "column"], how="anti", maintain_order="left")
        position = pl.col("row").cast(pl.Int64) * 2**16 + pl.col("column")
        is_string = position.is_in(strings.select(position).to_series().implode())
        kind = pl.when(is_string).then(Kind.STRING).otherwise(Kind.PLAIN).cast(pl.Int8)
        listed = pl.concat([others.with_columns(kind=kind), exact])
        if stale := self._stale.get(name.lower()):
            places = pl.DataFrame(sorted(stale), strings.schema, orient="row")
            current = listed.join(places, on=["row", "column"], how="anti", maintain_order="left")
            listed = pl.concat([current, places.with_columns(text=pl.lit("="), kind=pl.lit(Kind.STALE, pl.Int8))])
        if mark is None:
            return Cells(listed, merges, totals)
        written = range(int(mark[1]), int(mark[2]) + 1)
        return Cells(listed, merges, totals, written, [_columns()[letters] for letters in mark[4].split()])

    def _cells_from_xml(self, xml: pl.Series) -> pl.DataFrame:
        """Return the numbers that are long, fractional or specially formatted, and formulas without a value."""
        styles = "|".join(self._formats) or "none"
        wanted = (
            rf"{_CELL}{_FORMULA}(?:{_VALUE}[^<]*|<{_PREFIX}(?:v\s*/|is)>)?",
            rf"{_CELL}{_VALUE}-?(?:[0-9]*[.eE]|[0-9]{{16}})[^<]*",
            rf'<{_PREFIX}c\s(?:[^>/]*\s)?s="(?:{styles})"[^>/]*>\s*{_VALUE}[^<]+',
        )
        cell, text, type = pl.col("xml"), pl.col("text"), pl.col("type")
        tag = cell.str.split(">").list.first()
        cells = _find_all(xml, "|".join(wanted)).select(
            *_cell_position(),
            text=cell.str.split(">").list.last().str.strip_chars(),
            type=_attribute("t", tag).fill_null("n"),
            style=_attribute("s", tag),
            formula=cell.str.contains(f"<{_PREFIX}f"),
            stored=cell.str.contains(rf"<{_PREFIX}(?:v|is)\b"),
        )
        uncalculated = pl.col("formula") & (text == "") & ~(pl.col("stored") & type.is_in(["str", "inlineStr"]))
        if self._saved_by_library and cells.filter("formula")["text"].is_in(["0", ""]).all():
            uncalculated = pl.col("formula")
        missing = cells.filter(uncalculated).select(
            "row", "column", text=pl.lit("="), kind=pl.lit(Kind.UNCALCULATED, pl.Int8)
        )
        return pl.concat([missing, self._formatted(cells.filter(~uncalculated, type == "n", text != ""))])

    def _formatted(self, numbers: pl.DataFrame) -> pl.DataFrame:
        text, is_formatted = pl.col("text"), pl.col("style").is_in(list(self._formatters)).fill_null(False)
        shortest = text.cast(pl.Float64, strict=False).cast(pl.String).str.strip_suffix(".0")
        plain = pl.when(text.str.contains("^-?[0-9]+$")).then(text).otherwise(shortest.fill_null(text))
        parts = [numbers.filter(~is_formatted).select("row", "column", text=plain, kind=pl.lit(Kind.NUMBER, pl.Int8))]
        for (style,), cells in numbers.filter(is_formatted).group_by("style"):
            values = cells["text"].unique()
            formatted = text.replace_strict(values, [self._formatters[style](float(value)) for value in values])
            parts.append(cells.select("row", "column", formatted, kind=pl.lit(Kind.PLAIN, pl.Int8)))
        return pl.concat(parts)

    def _custom_formats(self) -> dict[str, str]:
        """Return the number format of each style whose cells may be, or be taken for, something else than a number."""
        used = self._package.number_formats(BUILT_IN)
        return {str(index): code for index, code in enumerate(used) if re.search("(?i)[dmyhs]|a/p|^000+$", code)}

    def _totals(self, name: str) -> list[Area]:
        tables = (table for table in self._package.tables(name) if table.get("totalsRowCount", "0") != "0")
        return [Area(rows[-1:], columns) for rows, columns in (cell_range(table.attrib["ref"]) for table in tables)]


def _subtotals(xml: pl.Series) -> list[Area]:
    """Return the total below a filtered table, or the subtotals and the total of an outline, as `write` makes them."""
    pattern = r'<c r="([A-Z]+)([0-9]+)"[^>]*><f(?:\s[^>]*)?>SUBTOTAL\((9|109),([A-Z]+)([0-9]+):[A-Z]+([0-9]+)\)</f>'
    starts: dict[str, dict[int, int]] = {"9": {}, "109": {}}  # for each row that sums those above it, the first
    for letter, row, function, summed, first, last in re.findall(pattern, "".join(_find_all(xml, pattern)["xml"])):
        if letter == summed and int(row) == int(last) + 1:
            starts[function][int(row)] = int(first)
    if area := xml.str.extract(r'<autoFilter ref="([A-Z]+[0-9]+:[A-Z]+[0-9]+)"').item():
        rows, columns = cell_range(area)
        if whole := [row for row, first in starts["109"].items() if first == rows[0] + 1]:
            return [Area(range(whole[0], whole[0] + 1), columns)]
    sums = starts["9"]
    if len(sums) > 1 and sums[min(sums)] == sums[max(sums)] and xml.str.contains('<row [^>]*outlineLevel="1"').item():
        return [Area(range(row, row + 1), range(1, len(_columns()) + 1)) for row in sums]
    return []


def _find_all(xml: pl.Series, pattern: str) -> pl.DataFrame:
    return xml.str.extract_all(pattern).explode().drop_nulls().to_frame("xml")


def _attribute(name: str, tag: pl.Expr) -> pl.Expr:
    return tag.str.extract(rf'\s{name}="[^"]*"', 0).str.slice(len(name) + 3).str.strip_suffix('"')


def _cell_position() -> list[pl.Expr]:
    address = pl.col("xml").str.extract(_ADDRESSED, 0).str.slice(4).str.strip_suffix('"')
    row = address.str.strip_chars_start(ascii_uppercase).cast(pl.Int32, strict=False)
    column = address.str.strip_chars_end(digits).replace_strict(_columns(), default=None, return_dtype=pl.Int32)
    return [row.alias("row"), column.alias("column")]


@cache
def _columns() -> dict[str, int]:
    return {column_letters(column): column for column in range(1, 26 + 26**2 + 26**3 + 1)}


class OdsWorkbook(FastexcelWorkbook):
    def __init__(self, label: str, content: bytes, archive: ZipFile) -> None:
        super().__init__(label, content)
        self._archive = archive

    def cells(self, name: str) -> Cells:
        return replace(super().cells(name), merges=self._merges.get(name, ()))

    @cached_property
    def _merges(self) -> dict[str | None, list[Area]]:
        with explain_damage(self._label):
            xml = self._archive.read("content.xml")
            sheets = ElementTree.fromstring(xml).iter(f"{_TABLE}table") if b"-spanned=" in xml else ()
            return {sheet.get(f"{_TABLE}name"): _merged_ranges(sheet) for sheet in sheets}


def _merged_ranges(sheet: ElementTree.Element) -> list[Area]:
    def count(element: ElementTree.Element, what: str) -> int:
        return int(element.get(f"{_TABLE}number-{what}", 1))

    merges, top = [], 1
    for row in sheet.iter(f"{_TABLE}table-row"):
        left = 1
        for cell in row:
            height, width = count(cell, "rows-spanned"), count(cell, "columns-spanned")
            if height * width > 1:
                merges.append(Area(range(top, top + height), range(left, left + width)))
            left += count(cell, "columns-repeated")
        top += count(row, "rows-repeated")
    return merges
