"""Finds how the columns of a sheet look, so that the sheet which replaces it can look the same."""

from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

import polars as pl

from pipecfg.io.formats.excel.cells import WRITTEN_MARK, cell_range, column_letters
from pipecfg.io.formats.excel.number_formats import BUILT_IN
from pipecfg.io.formats.excel.package import XlsxPackage
from pipecfg.io.formats.excel.sheet import MAX_COLUMNS, OldColumn
from pipecfg.io.formats.excel.xlsx import XlsxWorkbook
from pipecfg.io.inference.header import MAX_ROWS_ABOVE

# Formats that have only an id. Cells keep that id, so a likeness is enough: it serves for widths, totals and charts.
_LIKENESS = {"y": "yyyy-mm-dd", "h": "hh:mm:ss", "y h": "yyyy-mm-dd hh:mm", "[h]": "[hh]:mm:ss"}
_STANDARD = {
    **{id: _LIKENESS[kind] for id, kind in BUILT_IN.items()},
    **dict.fromkeys([3, 5, 6, 37, 38, 41, 42], "#,##0"),
    **dict.fromkeys([4, 7, 8, 12, 13, 39, 40, 43, 44], "#,##0.00"),
    **{1: "0", 2: "0.00", 9: "0%", 10: "0.00%", 11: "0.00E+00", 48: "##0.0E+0", 49: "@"},
}
_ROWS_BELOW = 20  # in which a column's style is looked for


def old_columns(path: Path, package: XlsxPackage, sheet: str, names: Sequence[str]) -> dict[str, OldColumn]:
    """Return the old column for each name: the one of that name, or else the one in its place if that has none."""
    tab = next((each for each in package.tabs if each.lower() == sheet.lower()), None)
    if tab is None or package.tabs[tab].link.kind != "worksheet":
        return {}
    header, old_names = _header(XlsxWorkbook(path.name, path.read_bytes(), package).cells(tab).listed, names)
    places = {name: place for place, name in old_names.items()}
    settings, styles, defaults = _head(package, tab, header + _ROWS_BELOW)
    formats = _formats(package)
    columns = {}
    for position, name in enumerate(names, 1):
        if place := places.get(_plain(name), None if position in old_names else position):
            setting = settings.get(place, {})
            below = (styles.get((row, place)) for row in range(header + 1, header + 1 + _ROWS_BELOW))
            style = next(filter(None, below), int(setting.get("style", 0)))
            width = float(setting["width"]) if "width" in setting else None
            format = None if column_letters(place) in defaults else formats[style]
            columns[name] = OldColumn(width, format, style, styles.get((header, place), 0))
    return columns


def _plain(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())


def _header(cells: pl.DataFrame, names: Sequence[str]) -> tuple[int, dict[int, str]]:
    """Return the row that has most of the names, or else the first of the fullest, and its texts by column."""
    rows: dict[int, dict[int, str]] = {}
    for row, column, text, _ in cells.filter(pl.col("row") <= MAX_ROWS_ABOVE).sort("row").iter_rows():
        rows.setdefault(row, {})[column] = _plain(text)
    wanted = set(map(_plain, names))
    return max(rows.items(), key=lambda row: (len(wanted & set(row[1].values())), len(row[1])), default=(1, {}))


def _head(
    package: XlsxPackage, sheet: str, last_row: int
) -> tuple[dict[int, dict[str, str]], dict[tuple[int, int], int], list[str]]:
    """Return each column's settings, the first cells' styles, and the columns whose formats pipecfg chose."""
    settings: dict[int, dict[str, str]] = {}
    styles: dict[tuple[int, int], int] = {}
    defaults: list[str] = []
    with package.open(package.tabs[sheet].link.part) as stream:
        for event, element in ElementTree.iterparse(stream, ("start", "comment")):
            if event == "comment":
                mark = WRITTEN_MARK.fullmatch(f"<!--{element.text}-->")
                defaults += mark[3].split() if mark else []
            elif element.tag.endswith("}col"):
                span = range(int(element.attrib["min"]), min(int(element.attrib["max"]), MAX_COLUMNS) + 1)
                settings |= dict.fromkeys(span, element.attrib)
            elif element.tag.endswith("}c") and "r" in element.attrib:
                rows, columns = cell_range(element.attrib["r"])
                if rows[0] > last_row:
                    break
                styles[rows[0], columns[0]] = int(element.get("s", 0))
    return settings, styles, defaults


def _formats(package: XlsxPackage) -> list[str | None]:
    """Return each style's number format, or None if it is General."""
    styles = package.tree(package.shared["styles"])
    own = {int(each.attrib["numFmtId"]): each.get("formatCode") for each in styles.iterfind("{*}numFmts/{*}numFmt")}
    codes = [(_STANDARD | own).get(int(each.get("numFmtId", 0))) for each in styles.iterfind("{*}cellXfs/{*}xf")]
    return [None if code and code.lower() == "general" else code for code in codes]
