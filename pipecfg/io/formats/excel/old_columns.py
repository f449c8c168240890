"""Finds how the columns of a sheet look, so that the sheet which replaces it can look the same."""

from collections.abc import Sequence
from itertools import islice
from xml.etree import ElementTree

from pipecfg.io.formats.excel.cells import WRITTEN_MARK, cell_range, column_letters
from pipecfg.io.formats.excel.number_formats import BUILT_IN
from pipecfg.io.formats.excel.package import XlsxPackage
from pipecfg.io.formats.excel.sheet import MAX_COLUMNS, OldColumn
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


def old_columns(package: XlsxPackage, sheet: str, names: Sequence[str]) -> dict[str, OldColumn]:
    """Return the old column for each name: the one of that name, or else the one in its place if that has none."""
    tab = next((each for each in package.tabs if each.lower() == sheet.lower()), None)
    if tab is None or package.tabs[tab].link.kind != "worksheet":
        return {}
    head = _Head(package, tab)
    formats = [None if code.lower() in ("", "general") else code for code in package.number_formats(_STANDARD)]
    header, old_names = head.find_header(names)
    places = {name: place for place, name in old_names.items()}
    columns = {}
    for position, name in enumerate(names, 1):
        if place := places.get(_plain(name), None if position in old_names else position):
            setting = head.settings.get(place, {})
            below = (head.styles.get((row, place)) for row in range(header + 1, header + 1 + _ROWS_BELOW))
            style = next(filter(None, below), int(setting.get("style", 0)))
            width = float(setting["width"]) if "width" in setting else None
            format = None if column_letters(place) in head.defaults else formats[style]
            hidden = place in old_names and setting.get("hidden") in ("1", "true")
            columns[name] = OldColumn(width, format, style, head.styles.get((header, place), 0), hidden)
    return columns


class _Head:
    """The first rows of a sheet. The others, which may be a million, are not parsed."""

    def __init__(self, package: XlsxPackage, sheet: str) -> None:
        self.settings: dict[int, dict[str, str]] = {}  # of each column
        self.styles: dict[tuple[int, int], int] = {}  # by row and column
        self.defaults: list[str] = []  # the letters of the columns whose formats pipecfg chose
        self._texts: dict[int, dict[int, str]] = {}
        shared: dict[tuple[int, int], int] = {}
        with package.open(package.tabs[sheet].link.part) as stream:
            for event, element in ElementTree.iterparse(stream, ("end", "comment")):
                if event == "comment":
                    mark = WRITTEN_MARK.fullmatch(f"<!--{element.text}-->")
                    self.defaults += mark[3].split() if mark else []
                elif element.tag.endswith("}col"):
                    span = range(int(element.attrib["min"]), min(int(element.attrib["max"]), MAX_COLUMNS) + 1)
                    self.settings |= dict.fromkeys(span, element.attrib)
                elif element.tag.endswith("}c") and "r" in element.attrib:
                    (row,), (column,) = cell_range(element.attrib["r"])
                    if row > MAX_ROWS_ABOVE + _ROWS_BELOW:
                        break
                    self.styles[row, column] = int(element.get("s", 0))
                    if text := element.findtext("{*}v") or _text_of(element.find("{*}is")):
                        self._texts.setdefault(row, {})[column] = _plain(text)
                        if element.get("t") == "s":
                            shared[row, column] = int(text)
        strings = _shared_strings(package, max(shared.values()) + 1) if shared else []
        for (row, column), index in shared.items():
            self._texts[row][column] = _plain(strings[index])

    def find_header(self, names: Sequence[str]) -> tuple[int, dict[int, str]]:
        """Return the row that has most of the names, or else the first of the fullest, and its texts by column."""
        wanted, rows = set(map(_plain, names)), self._texts.items()
        return max(rows, key=lambda row: (len(wanted & set(row[1].values())), len(row[1])), default=(1, {}))


def _plain(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())


def _text_of(string: ElementTree.Element | None) -> str:
    runs = [] if string is None else [*string.iterfind("{*}t"), *string.iterfind("{*}r/{*}t")]
    return "".join(run.text or "" for run in runs)


def _shared_strings(package: XlsxPackage, count: int) -> list[str]:
    with package.open(package.shared["sharedStrings"]) as stream:
        strings = (element for _, element in ElementTree.iterparse(stream) if element.tag.endswith("}si"))
        return list(map(_text_of, islice(strings, count)))
