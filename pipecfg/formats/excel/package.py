"""The parts of an xlsx file, how they refer to one another, and which formulas depend on a replaced sheet."""

import posixpath
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from html import unescape
from itertools import product
from typing import IO, NamedTuple
from urllib.parse import unquote
from xml.etree import ElementTree
from xml.parsers.expat import ExpatError
from zipfile import BadZipFile, ZipFile

from pipecfg.errors import DataError
from pipecfg.formats.excel.cells import cell_range, column_number

_DAMAGE_ERRORS = (
    *(BadZipFile, zlib.error, EOFError, RuntimeError),
    *(ElementTree.ParseError, ExpatError, LookupError, ValueError, OverflowError),
)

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

_SheetColumns = tuple[str, range]  # a sheet's name in lower case, and some of its columns


class Relationship(NamedTuple):
    kind: str
    part: str


class SheetEntry(NamedTuple):
    link: Relationship
    visible: bool


class XlsxPackage:
    def __init__(self, archive: ZipFile) -> None:
        self.archive = archive
        self.parts = {name.replace("\\", "/").lower(): name for name in archive.namelist()}  # as links spell them
        self.main = {link.kind: link.part for link in self.links("").values()}["officeDocument"]
        self.book = self.tree(self.main)
        links = self.links(self.main)
        self.shared = {link.kind: link.part for link in links.values()}
        self.tabs = {
            sheet.attrib["name"]: SheetEntry(links[value], sheet.get("state", "visible") == "visible")
            for sheet in self.book.iterfind("{*}sheets/{*}sheet")
            for key, value in sheet.items()
            if key.endswith("}id") and value
        }
        self.from_1904 = any(
            options.get("date1904") in ("1", "true") for options in self.book.iterfind("{*}workbookPr")
        )

    def open(self, part: str) -> IO[bytes]:
        return self.archive.open(self.parts[part.lower()])

    def tree(self, part: str) -> ElementTree.Element:
        with self.open(part) as stream:
            return ElementTree.parse(stream).getroot()

    def tables(self, sheet: str) -> list[ElementTree.Element]:
        """Return the definitions of the Excel tables on a sheet."""
        return [
            self.tree(link.part) for link in self.links(self.tabs[sheet].link.part).values() if link.kind == "table"
        ]

    def number_formats(self, built_in: Mapping[int, str]) -> list[str]:
        """Return each style's number format, which is empty for an id that is neither defined nor among these."""
        styles = self.tree(self.shared["styles"]) if "styles" in self.shared else ElementTree.Element("")
        own = styles.iterfind("{*}numFmts/{*}numFmt")
        codes = {**built_in, **{int(format.attrib["numFmtId"]): format.get("formatCode", "") for format in own}}
        return [codes.get(int(style.get("numFmtId", 0)), "") for style in styles.iterfind("{*}cellXfs/{*}xf")]

    def links(self, part: str) -> dict[str, Relationship]:
        if links_part(part).lower() not in self.parts:
            return {}
        links = {}
        for link in self.tree(links_part(part)):
            target = posixpath.join("/", posixpath.dirname(part), unquote(link.attrib["Target"]))
            links[link.attrib["Id"]] = Relationship(
                posixpath.basename(link.attrib["Type"]), posixpath.normpath(target)[1:]
            )
        return links


def links_part(part: str) -> str:
    """Return the name of the part that holds this part's relationships."""
    return posixpath.join(posixpath.dirname(part), "_rels", f"{posixpath.basename(part)}.rels")


@contextmanager
def explain_damage(label: str) -> Iterator[None]:
    """Report the errors of a damaged archive or damaged XML as a `DataError`."""
    try:
        yield
    except _DAMAGE_ERRORS as error:
        raise DataError(f"{label} is damaged, or is not an xlsx workbook ({error})") from error


def replacement_mark(sheet: str) -> str:
    return _MARK + sheet.lower().encode().hex()


def stale_cells(package: XlsxPackage) -> dict[str, set[tuple[int, int]]]:
    """Return the rows and columns of the cells that depend on a replaced sheet, by sheet name in lower case.

    The writer notes each replaced sheet in a comment in the workbook's XML, which is gone once a spreadsheet program
    has recalculated and saved the file. Formulas are followed by column, so one that is in doubt counts as stale.
    INDIRECT counts as using every sheet.
    """
    with package.open(package.main) as stream:
        marks = re.findall(f"<!--{_MARK}((?:[0-9a-f]{{2}})+)-->".encode(), stream.read())
    if not marks:
        return {}
    changed = {bytes.fromhex(mark.decode()).decode(errors="replace"): set(_EVERY_COLUMN) for mark in marks}
    waiting: dict[tuple[str, frozenset[_SheetColumns]], list[tuple[int, int]]] = {}
    for sheet, areas, cells in _Formulas(package):
        waiting.setdefault((sheet, areas), []).extend(cells)

    def is_changed(area: _SheetColumns) -> bool:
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
        for entry in package.book.iterfind("{*}definedNames/{*}definedName"):
            self._defined.setdefault(entry.attrib["name"].lower(), []).append(entry.text or "")
        self._tables = {
            table.get("displayName", "").lower(): name.lower()
            for name in package.tabs
            for table in package.tables(name)
        }

    def __iter__(self) -> Iterator[tuple[str, frozenset[_SheetColumns], list[tuple[int, int]]]]:
        for name, tab in self._package.tabs.items():
            with self._package.open(tab.link.part) as stream:
                xml = stream.read().decode(errors="replace")
            shared: dict[str, tuple[int, frozenset[_SheetColumns]]] = {}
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
                    cells = list(product(rows, columns))
                yield name.lower(), areas, cells

    def _areas(self, formula: str, own: str, seen: tuple[str, ...] = ()) -> Iterator[_SheetColumns]:
        for match in _REFERENCE.finditer(formula):
            ends = (match["sheet"] or (match["quoted"] or "").replace("''", "'")).lower().split(":")
            places = sorted(self._sheets.index(end) for end in ends if end in self._sheets)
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
