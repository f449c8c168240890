"""Finds the formulas whose saved values are from before pipecfg replaced a sheet.

The writer notes each replaced sheet in a comment in the workbook's XML, which is gone once a spreadsheet program has
recalculated and saved the file. Formulas are followed by column, so one that is in doubt counts as stale.
"""

import re
from collections.abc import Iterator
from html import unescape

from pipecfg.io.formats.excel.cells import cell_range, column_number
from pipecfg.io.formats.excel.package import XlsxPackage

_MARK = "pipecfg replaced "
_EVERY_COLUMN = range(1, 16_385)
_FORMULA = re.compile(r'<(?:\w+:)?c\s[^>]*?\br="([A-Z]+)(\d+)"[^>]*(?<!/)>\s*<(?:\w+:)?f\b([^>]*?)(?:/>|>([^<]*))')
_REFERENCE = re.compile(
    r"""
      "[^"]*"
    | (?: (?: '(?P<quoted>(?:[^']|'')+)' | (?P<sheet>[\w.]+(?::[\w.]+)?) ) ! )?
      (?: \$?(?P<left>[A-Z]{1,3}) (?: \$?\d+ | (?=:\$?[A-Z]) ) (?: :\$?(?P<right>[A-Z]{1,3})\$?\d* )? (?![\w.(\[])
        | (?P<rows>\$?\d+:\$?\d+)
        | (?P<name>[\w.\\]+) )
    """,
    re.VERBOSE,
)

Area = tuple[str, range]  # a sheet's name in lower case, and some of its columns


def replacement_mark(sheet: str) -> str:
    return _MARK + sheet.lower().encode().hex()


def stale_cells(package: XlsxPackage) -> dict[str, set[tuple[int, int]]]:
    """Return the rows and columns of the cells that depend on a replaced sheet, by sheet name in lower case."""
    with package.open(package.main) as stream:
        marks = re.findall(f"<!--{_MARK}((?:[0-9a-f]{{2}})+)-->".encode(), stream.read())
    if not marks:
        return {}
    changed = {bytes.fromhex(mark.decode()).decode(errors="replace"): set(_EVERY_COLUMN) for mark in marks}
    waiting: dict[tuple[str, frozenset[Area]], list[tuple[int, int]]] = {}
    for sheet, areas, cells in _Formulas(package):
        waiting.setdefault((sheet, areas), []).extend(cells)

    def is_changed(area: Area) -> bool:
        return area[0] in changed and not changed[area[0]].isdisjoint(area[1])

    stale: dict[str, set[tuple[int, int]]] = {}
    while found := [key for key in waiting if any(map(is_changed, key[1]))]:
        for key in found:
            cells = waiting.pop(key)
            stale.setdefault(key[0], set()).update(cells)
            changed.setdefault(key[0], set()).update(column for _, column in cells)
    return stale


class _Formulas:
    """Each formula of a workbook: its sheet, the areas that it may read, and the cells that it fills."""

    def __init__(self, package: XlsxPackage) -> None:
        self._package = package
        self._sheets = [name.lower() for name in package.tabs]
        self._defined: dict[str, list[str]] = {}
        for each in package.book.iterfind("{*}definedNames/{*}definedName"):
            self._defined.setdefault(each.attrib["name"].lower(), []).append(each.text or "")
        self._tables = {
            table.get("displayName", "").lower(): name.lower()
            for name in package.tabs
            for table in package.tables(name)
        }

    def __iter__(self) -> Iterator[tuple[str, frozenset[Area], list[tuple[int, int]]]]:
        for name, tab in self._package.tabs.items():
            with self._package.open(tab.link.part) as stream:
                xml = stream.read().decode(errors="replace")
            shared: dict[str, tuple[int, frozenset[Area]]] = {}
            for letters, row, attributes, text in _FORMULA.findall(xml):
                column, settings = column_number(letters), dict(re.findall(r'(\w+)="([^"]*)"', attributes))
                areas = frozenset(self._areas(unescape(text), name.lower()))
                cells = [(int(row), column)]
                if "si" in settings and text:
                    shared[settings["si"]] = column, areas
                elif settings.get("si") in shared:  # a copy, whose references may have moved with it
                    first, areas = shared[settings["si"]]
                    shift = column - first
                    areas |= {(sheet, range(span.start + shift, span.stop + shift)) for sheet, span in areas}
                elif "ref" in settings:  # an array
                    rows, columns = cell_range(settings["ref"])
                    cells = [(each, other) for each in rows for other in columns]
                yield name.lower(), areas, cells

    def _areas(self, formula: str, own: str, seen: tuple[str, ...] = ()) -> Iterator[Area]:
        for match in _REFERENCE.finditer(formula):
            ends = (match["sheet"] or (match["quoted"] or "").replace("''", "'")).lower().split(":")
            places = sorted(self._sheets.index(each) for each in ends if each in self._sheets)
            sheets = self._sheets[places[0] : places[-1] + 1] if places else [own]
            name = (match["name"] or "").lower()
            if match["left"]:
                left, right = sorted(map(column_number, (match["left"], match["right"] or match["left"])))
                yield from ((sheet, range(left, right + 1)) for sheet in sheets)
            elif name == "indirect":
                yield from ((sheet, _EVERY_COLUMN) for sheet in self._sheets)
            elif match["rows"] or name == "offset":
                yield from ((sheet, _EVERY_COLUMN) for sheet in sheets)
            elif name in self._tables:
                yield self._tables[name], _EVERY_COLUMN
            elif name not in seen:
                for meaning in self._defined.get(name, ()):
                    yield from self._areas(meaning, own, (*seen, name))
