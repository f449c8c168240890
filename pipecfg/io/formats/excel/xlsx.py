"""Reads an xlsx file's cells with fastexcel, and takes from the XML what fastexcel rounds or leaves out."""

import re
from functools import cache
from string import ascii_uppercase, digits

import polars as pl

from pipecfg.errors import DataError
from pipecfg.io.formats.excel.cells import WRITTEN_MARK, Area, Cells, Kind, cell_range, check_extent, column_letters
from pipecfg.io.formats.excel.fastexcel_workbook import FastexcelWorkbook
from pipecfg.io.formats.excel.number_formats import BUILT_IN, formatter_of
from pipecfg.io.formats.excel.package import XlsxPackage, explain_damage
from pipecfg.io.formats.excel.stale import stale_cells

_PREFIX = "(?:[A-Za-z0-9]+:)?"
_CELL, _VALUE = rf"<{_PREFIX}c\s[^>/]*>\s*", rf"<{_PREFIX}v(?:\s[^>/]*)?>"
_FORMULA = rf"<{_PREFIX}f(?:\s[^>]*)?(?:/>|>[^<]*</{_PREFIX}f>)\s*"
_ADDRESSED = r'\sr="[A-Z]{1,3}[0-9]+"'
_STRING_CELL = rf'<{_PREFIX}c\s(?:[^>]*\s)?t="(?:s|str|inlineStr)"[^>]*'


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
        return [Area(rows[-1:], columns) for rows, columns in (cell_range(each.attrib["ref"]) for each in tables)]


def _subtotals(xml: pl.Series) -> list[Area]:
    """Return the row right below a filtered table, if its formulas sum all the rows of that table."""
    area = xml.str.extract(r'<autoFilter ref="([A-Z]+[0-9]+:[A-Z]+[0-9]+)"').item()
    if area is None:
        return []
    rows, columns = cell_range(area)
    formula = rf"SUBTOTAL\(109,[A-Z]+{rows[0] + 1}:[A-Z]+([0-9]+)\)"
    end = xml.str.extract(rf"<f(?:\s[^>]*)?>{formula}</f>").item()
    if end is None or not xml.str.contains(rf'<c r="[A-Z]+{int(end) + 1}"[^>]*><f(?:\s[^>]*)?>{formula}').item():
        return []
    return [Area(range(int(end) + 1, int(end) + 2), columns)]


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
