"""The cells of an xlsx file, from its XML: fastexcel tells neither merged cells nor formulas without a value."""

import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from xml.etree.ElementTree import Element, iterparse

import polars as pl

from pipecfg.tables.formats.excel.cells import (
    LISTING,
    NUMBER,
    PLAIN,
    UNCALCULATED,
    Cells,
    Merge,
    Workbook,
    check_extent,
    spell_clock,
    spell_moment,
    spell_number,
)
from pipecfg.tables.formats.excel.package import Package, readable

_CHUNK = 100_000  # cells that are held as Python objects at a time
_ESCAPE = re.compile("_x((?![Dd][89A-Fa-f])[0-9A-Fa-f]{4})_")
_LITERALS = re.compile(r'"[^"]*"|[\\_*].|\[(?![hms]+\])[^\]]*\]|general|e[-+]')
# The number formats that have only an id. Those from 27 on differ by country, but not in kind.
_BUILT_IN = {
    **dict.fromkeys([*range(14, 18), *range(27, 32), *range(34, 37), *range(50, 59)], "y"),
    **dict.fromkeys([*range(18, 22), 32, 33, 45, 47], "h"),
    22: "y h",
    46: "[h]",
}

Speller = Callable[[float], str]


class XlsxWorkbook(Workbook):
    def __init__(self, label: str, package: Package) -> None:
        self._label, self._package = label, package
        self.names = [name for name, tab in package.tabs.items() if tab.link.kind == "worksheet"]
        self._strings = list(self._shared_strings())
        self._spellers = self._styles()
        # Such a workbook was last saved by a library, which may have put 0 for the result of every formula.
        self._by_library = package.book.find("{*}calcPr[@calcId='124519'][@fullCalcOnLoad='1']") is not None

    def is_visible(self, name: str) -> bool:
        return self._package.tabs[name].visible

    def cells(self, name: str) -> Cells:
        place = f"{self._label}, sheet '{name}'"
        chunks, merges = [], []
        found: list[tuple[int, int, str, int, bool]] = []
        row = last_row = last_column = 0
        listing = partial(pl.DataFrame, schema={**LISTING, "formula": pl.Boolean()}, orient="row")
        with readable(place), self._package.open(self._package.tabs[name].link.part) as stream:
            for _, element in iterparse(stream):
                if element.tag.endswith("}row"):
                    row, column = int(element.get("r") or row + 1), 0
                    space = element.tag.removesuffix("row")
                    value, formula = f"{space}v", f"{space}f"
                    for cell in element:
                        address = cell.get("r")
                        column = _column(address.rstrip("0123456789")) if address else column + 1
                        is_formula = cell.find(formula) is not None
                        text, kind = self._spell(cell, cell.findtext(value), is_formula)
                        if text:
                            found.append((row, column, text, kind, is_formula))
                            if column > last_column or row > last_row:
                                last_row, last_column = max(row, last_row), max(column, last_column)
                                check_extent(place, last_row, last_column)
                    element.clear()
                    if len(found) > _CHUNK:
                        chunks.append(listing(found))
                        found = []
                elif element.tag.endswith("}mergeCell"):
                    merges.append(_merge(element.attrib["ref"]))
        listed = pl.concat([*chunks, listing(found)])
        if self._by_library and listed.filter("formula")["text"].is_in(["0", "00:00:00"]).all():
            listed = listed.with_columns(kind=pl.when("formula").then(UNCALCULATED).otherwise("kind").cast(pl.Int8))
        return Cells(listed.drop("formula"), merges)

    def _spell(self, cell: Element, value: str | None, is_formula: bool) -> tuple[str, int]:
        type = cell.get("t", "n")
        if not value:
            if type == "inlineStr":
                return "".join(_text(each) for each in cell if each.tag.endswith("}is")), PLAIN
            return ("=", UNCALCULATED) if is_formula and (type != "str" or value is None) else ("", PLAIN)
        if type == "n":
            if speller := self._spellers.get(cell.get("s", "0")):
                return speller(float(value)), PLAIN
            return str(int(value)) if value.lstrip("-").isdigit() else spell_number(float(value)), NUMBER
        if type == "s":
            return self._strings[int(value)], PLAIN
        if type == "b":
            return "TRUE" if value in ("1", "true") else "FALSE", PLAIN
        return _unescape(value), PLAIN

    def _shared_strings(self) -> Iterator[str]:
        if (part := self._package.shared.get("sharedStrings", "")).lower() in self._package.parts:
            with self._package.open(part) as stream:
                for _, element in iterparse(stream):
                    if element.tag.endswith("}si"):
                        yield _text(element)
                        element.clear()

    def _styles(self) -> dict[str, Speller | None]:
        if "styles" not in self._package.shared:
            return {}
        styles = self._package.tree(self._package.shared["styles"])
        own = styles.iterfind("{*}numFmts/{*}numFmt")
        codes = _BUILT_IN | {int(each.attrib["numFmtId"]): each.get("formatCode", "") for each in own}
        return {
            str(index): _speller(codes.get(int(style.get("numFmtId", 0)), ""), self._package.from_1904)
            for index, style in enumerate(styles.iterfind("{*}cellXfs/{*}xf"))
        }


def _speller(format: str, from_1904: bool) -> Speller | None:
    """How to spell numbers that this format shows as something else: dates, times, or codes with leading zeros."""
    if re.fullmatch("000+", format):
        return lambda number: spell_number(number).zfill(len(format) if number.is_integer() and number >= 0 else 0)
    code = _LITERALS.sub("", format.lower()).split(";")[0]
    has_time = bool(re.search(r"[hs\[]", code))
    if re.search("[dy]", code) or ("m" in code and not has_time):
        return partial(spell_moment, from_1904=from_1904, with_time=has_time)
    if not has_time:
        return None
    return lambda days: spell_clock(days) if "[" in code or days < 366 else spell_moment(days, from_1904, True)


def _text(string: Element) -> str:
    """Its runs of text, without the reading aids of Japanese."""
    runs = (piece for child in string if not child.tag.endswith("}rPh") for piece in child.iter())
    return _unescape("".join([piece.text or "" for piece in runs if piece.tag.endswith("}t")]))


def _unescape(text: str) -> str:
    return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), text) if "_x" in text else text


@cache
def _column(letters: str) -> int:
    if not re.fullmatch("[A-Za-z]{1,3}", letters):
        raise ValueError(f"there is no column {letters[:10]}")
    return sum((ord(letter) - ord("@")) * 26**power for power, letter in enumerate(reversed(letters.upper())))


def _merge(area: str) -> Merge:
    corners = [(int(row), _column(letters)) for letters, row in re.findall(r"([A-Z]+)\$?(\d+)", area)]
    (top, left), (bottom, right) = corners[0], corners[-1]
    return Merge(range(top, bottom + 1), range(left, right + 1))
