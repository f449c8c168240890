"""Reads the cells of xlsx, xlsb and ods files with fastexcel, and takes from their XML what it leaves out.

A sheet of an xlsx file goes to the compiled scanner first, which gives the same cells or gives up.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, cached_property, lru_cache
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
    column_number,
    format_number,
)
from pipecfg.formats.excel.number_formats import BUILT_IN, formatter_of
from pipecfg.formats.excel.package import XlsxPackage, explain_damage, stale_cells
from pipecfg.formats.excel.scanned import GaveUp, scan_shared_strings, scan_sheet

if TYPE_CHECKING:
    from fastexcel import DType, ExcelReader, ExcelSheet

_ERRORS = {"Div0": "#DIV/0!", "NA": "#N/A", "Name": "#NAME?", "Null": "#NULL!", "Num": "#NUM!", "Ref": "#REF!"}

_CACHED_DAYS = 1 << 15  # that are formatted once, though they stand in every block of rows

_PREFIX = "(?:[A-Za-z0-9]+:)?"
_CELL, _VALUE = rf"<{_PREFIX}c\s[^>/]*>\s*", rf"<{_PREFIX}v(?:\s[^>/]*)?>"
_FORMULA = rf"<{_PREFIX}f(?:\s[^>]*)?(?:/>|>[^<]*</{_PREFIX}f>)\s*"
_ADDRESSED = r'\sr="[A-Z]{1,3}[0-9]+"'
_STRING_CELL = rf'<{_PREFIX}c\s(?:[^>]*\s)?t="(?:s|str|inlineStr)"[^>]*'

_USUAL_DECIMAL = r"^-?(?:[1-9][0-9]*\.[0-9]*[1-9]|0\.0{0,3}[1-9](?:[0-9]*[1-9])?)$"

_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


class FastexcelWorkbook(Workbook):
    def __init__(self, label: str, content: bytes, names: Sequence[str] | None = None) -> None:
        self._label, self._content = label, content
        self.names = self._book.sheet_names if names is None else names

    @cached_property
    def _book(self) -> "ExcelReader":
        import fastexcel

        with self._explain_errors():
            return fastexcel.read_excel(self._content)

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
        super().__init__(label, content, [name for name, tab in package.tabs.items() if tab.link.kind == "worksheet"])
        self._package = package
        self._formats = self._custom_formats()
        formatters = {code: formatter_of(code, package.from_1904) for code in self._formats.values()}
        cached = {code: lru_cache(_CACHED_DAYS)(formatter) for code, formatter in formatters.items() if formatter}
        self._formatters = {style: cached[code] for style, code in self._formats.items() if code in cached}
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
        listed: pl.DataFrame | None
        with explain_damage(place):
            try:
                listed, xml = self._scanned(name, place)
            except GaveUp:
                with self._package.open(self._package.tabs[name].link.part) as stream:
                    xml = _as_text(stream.read())
                listed = self._parsed(name, place, xml)
            areas = _find_all(xml, rf"<{_PREFIX}mergeCell\s[^>]*>").select(_attribute("ref", pl.col("xml")))
            merges = [cell_range(area) for area in areas.to_series().drop_nulls()]
            totals = self._totals(name) or _subtotals(xml)
            mark = WRITTEN_MARK.match(xml.str.extract(WRITTEN_MARK.pattern, 0).item() or "")
        if listed is None:
            return Cells(super().cells(name).listed, merges, totals)
        if stale := self._stale.get(name.lower()):
            places = pl.DataFrame(sorted(stale), listed.select("row", "column").schema, orient="row")
            listed = _with_unusable(listed, places, Kind.STALE)
        if mark is None:
            return Cells(listed, merges, totals)
        written = range(int(mark[1]), int(mark[2]) + 1)
        return Cells(listed, merges, totals, written, [column_number(letters) for letters in mark[4].split()])

    def _scanned(self, name: str, place: str) -> tuple[pl.DataFrame, pl.Series]:
        """Return the sheet's cells, and the rest of its XML."""
        styles = bytes(style in self._formats for style in range(max(self._formats, default=0) + 1))
        with self._package.open(self._package.tabs[name].link.part) as stream:
            listed, blank_formulas, xml = scan_sheet(stream, self._strings, styles, self._formatted)
        check_extent(place, *listed.select("row", "column").max().fill_null(0).row(0))
        if self._saved_by_library and blank_formulas.height:
            listed = _with_unusable(listed, blank_formulas, Kind.UNCALCULATED)
        return listed, _as_text(xml)

    @cached_property
    def _strings(self) -> pl.Series:
        """Return the shared strings, or none if the scanner gives up. It then gives up at any sheet that uses one."""
        if (part := self._package.shared.get("sharedStrings", "")).lower() in self._package.parts:
            with suppress(GaveUp), self._package.open(part) as stream:
                return scan_shared_strings(stream)
        return pl.Series(dtype=pl.String)

    def _parsed(self, name: str, place: str, xml: pl.Series) -> pl.DataFrame | None:
        """Return the sheet's cells, or None if they have no addresses, which some programs leave out."""
        if xml.str.contains(r'\sr="(?:[A-Z]{2,3}[0-9]|[A-Z][0-9]{7})').item():  # fastexcel would fill the gaps
            corner = _find_all(xml, f"{_ADDRESSED}[^>/]*>").select(_cell_position()).max().fill_null(0)
            check_extent(place, *corner.row(0))
        exact = self._cells_from_xml(xml)
        if exact["row"].has_nulls():
            if (exact["kind"] == Kind.UNCALCULATED).any():
                raise DataError(f"{place} has a formula without a saved value; recalculate the workbook and save it")
            return None
        strings = _find_all(xml, _STRING_CELL).select(_cell_position()).drop_nulls()
        others = self._texts(name).join(exact, on=["row", "column"], how="anti", maintain_order="left")
        position = pl.col("row").cast(pl.Int64) * 2**16 + pl.col("column")
        is_string = position.is_in(strings.select(position).to_series().implode())
        kind = pl.when(is_string).then(Kind.STRING).otherwise(Kind.PLAIN).cast(pl.Int8)
        return pl.concat([others.with_columns(kind=kind), exact])

    def _cells_from_xml(self, xml: pl.Series) -> pl.DataFrame:
        """Return the numbers that are long, fractional or specially formatted, and formulas without a value."""
        styles = "|".join(map(str, self._formats)) or "none"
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
        numbers = cells.filter(~uncalculated, type == "n", text != "")
        texts, kinds = self._formatted(numbers["text"], numbers["style"].cast(pl.Int32, strict=False))
        return pl.concat([missing, numbers.select("row", "column", text=texts, kind=kinds)])

    def _formatted(self, numbers: pl.Series, styles: pl.Series) -> tuple[pl.Series, pl.Series]:
        """Return the text and the kind of each stored number."""
        is_formatted = styles.is_in(list(self._formatters)).fill_null(False)
        # Any decimal of up to 15 digits is the shortest text for its float. Polars gives a tiny one an exponent.
        is_usual = (numbers.str.len_bytes() <= 16) & numbers.str.contains(_USUAL_DECIMAL)
        others = (~(is_formatted | is_usual | numbers.str.contains("^-?[0-9]+$"))).arg_true()
        stored = numbers.gather(others)
        shortest = stored.cast(pl.Float64, strict=False).cast(pl.String).str.strip_suffix(".0").fill_null(stored)
        texts = numbers.clone().scatter(others, shortest)
        for style in styles.filter(is_formatted).unique():
            stored = numbers.gather(places := (styles == style).arg_true())
            values = stored.unique()
            shown = pl.Series(list(map(self._formatters[style], map(float, values.to_list()))), dtype=pl.String)
            texts = texts.scatter(places, stored.replace_strict(values, shown))
        return texts, (~is_formatted).cast(pl.Int8) * Kind.NUMBER

    def _custom_formats(self) -> dict[int, str]:
        """Return the number format of each style whose cells may be, or be taken for, something else than a number."""
        used = self._package.number_formats(BUILT_IN)
        return {index: code for index, code in enumerate(used) if re.search("(?i)[dmyhs]|a/p|^000+$", code)}

    def _totals(self, name: str) -> list[Area]:
        tables = (table for table in self._package.tables(name) if table.get("totalsRowCount", "0") != "0")
        return [Area(rows[-1:], columns) for rows, columns in (cell_range(table.attrib["ref"]) for table in tables)]


def _as_text(xml: bytes) -> pl.Series:
    if (text := pl.Series([xml]).cast(pl.String, strict=False)).has_nulls():
        raise ValueError("its XML is not UTF-8")
    return text


def _with_unusable(listed: pl.DataFrame, places: pl.DataFrame, kind: Kind) -> pl.DataFrame:
    """Mark the formulas in these rows and columns as having no value."""
    others = listed.join(places, on=["row", "column"], how="anti", maintain_order="left")
    return pl.concat([others, places.with_columns(text=pl.lit("="), kind=pl.lit(kind, pl.Int8))])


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
