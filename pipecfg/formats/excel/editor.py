"""Moves sheets that XlsxWriter has made into an existing workbook, and finds how a replaced sheet's columns looked.

XlsxWriter cannot open a workbook. Its lists and styles are changed with minidom, which keeps the prefixes of
namespaces; Excel relies on them.
"""

import posixpath
import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import count, islice
from typing import Any, NoReturn
from xml.dom import minidom
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, iterparse

from pipecfg.errors import DataError
from pipecfg.formats.excel.cells import WRITTEN_MARK, cell_range, column_letters, column_number
from pipecfg.formats.excel.charts import CHART_NAME
from pipecfg.formats.excel.number_formats import BUILT_IN
from pipecfg.formats.excel.package import XlsxPackage, links_part, replacement_mark
from pipecfg.formats.excel.sheet import MAX_COLUMNS, STYLED_CELL, OldColumn, Sheet
from pipecfg.formats.inference.header import MAX_ROWS_ABOVE

_MAIN = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
_LINKS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
_SHEET_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml.worksheet+xml"
_TYPES = "[Content_Types].xml"
_FIRST_OWN_FORMAT = 164
_SHARED_TEXT = re.compile(rb"<(\w+:|)si\s*(?:/>|>.*?</\1si\s*>)", re.DOTALL)

# Formats that have only an id. Cells keep that id, so a likeness is enough: it serves for widths, totals and charts.
_LIKENESS = {"y": "yyyy-mm-dd", "h": "hh:mm:ss", "y h": "yyyy-mm-dd hh:mm", "[h]": "[hh]:mm:ss"}
_STANDARD = {
    **{id: _LIKENESS[kind] for id, kind in BUILT_IN.items()},
    **dict.fromkeys([3, 5, 6, 37, 38, 41, 42], "#,##0"),
    **dict.fromkeys([4, 7, 8, 12, 13, 39, 40, 43, 44], "#,##0.00"),
    **{1: "0", 2: "0.00", 9: "0%", 10: "0.00%", 11: "0.00E+00", 48: "##0.0E+0", 49: "@"},
}
_ROWS_BELOW = 20  # in which a column's style is looked for


class WorkbookEditor:
    def __init__(self, label: str, package: XlsxPackage) -> None:
        self.label, self.package = label, package
        self._changed: dict[str, minidom.Document] = {}
        self._replaced: dict[str, bytes | None] = {}
        self._cleared: set[str] = set()  # the parts of the sheets that are replaced
        if package.book.tag != f"{{{_MAIN}}}workbook" or "styles" not in package.shared:
            self._refuse("it is not an ordinary xlsx workbook")
        if any(part.startswith("_xmlsignatures/") for part in package.parts):
            self._refuse("that would break its signature")

    def take_sheet(self, sheet: Sheet, blank: XlsxPackage) -> tuple[str, str]:
        """Add or empty the sheet of this name. Return the part in which to write it, and its blank XML."""
        old = next((tab for tab in self.package.tabs if tab.lower() == sheet.name.lower()), None)
        part = self._add(sheet.name, sheet.hidden) if old is None else self._clear(old)
        source = blank.tabs[sheet.name].link.part
        self._take_links(blank, source, part)
        self._take_names(blank, sheet.name)
        self._recalculate()
        xml = blank.archive.read(source).decode().replace(' tabSelected="1"', "", 1)
        return part, self._restyle(xml, sheet, blank.tree(blank.shared["styles"]))

    def changes(self) -> dict[str, bytes | None]:
        """Return the content of each new or changed part, and None for each that is not to be copied."""
        changed = {part: document.toxml("UTF-8") for part, document in self._changed.items()}
        return self._replaced | changed | self._without_old_texts()

    def _without_old_texts(self) -> dict[str, bytes]:
        """Empty the shared texts that only the replaced sheets had. The others keep their numbers."""
        unused = {number for part in self._cleared for number in self._text_numbers(part)}
        for part in {tab.link.part for tab in self.package.tabs.values()} - self._cleared if unused else ():
            unused.difference_update(self._text_numbers(part))
        if not unused:
            return {}
        stored, numbers = self.package.parts[self.package.shared["sharedStrings"].lower()], count()

        def emptied(text: re.Match[bytes]) -> bytes:
            return text.expand(rb"<\1si><\1t></\1t></\1si>") if next(numbers) in unused else text[0]

        return {stored: _SHARED_TEXT.sub(emptied, self.package.archive.read(stored))}

    def _text_numbers(self, part: str) -> Iterator[int]:
        with self.package.open(part) as stream:
            for _, element in iterparse(stream):
                if element.tag.endswith("}row"):
                    yield from (int(value.text) for value in element.iterfind("*[@t='s']/{*}v") if value.text)
                    element.clear()

    def _restyle(self, xml: str, sheet: Sheet, styles: Element) -> str:
        """Give the cells this workbook's style numbers: those of the old columns, or copies of the blank's styles."""
        columns = list(sheet.columns.values())

        @cache
        def take(style: int, base: int = 0) -> int:
            return self._take_style(styles, styles.findall("{*}cellXfs/{*}xf")[style], base)

        def restyled(cell: re.Match[str]) -> str:
            row, style = int(cell[2]), int(cell[3])
            if sheet.header_row <= row <= sheet.last_row - bool(sheet.groups):
                column = columns[column_number(cell[1]) - 1]
                if row == sheet.header_row:
                    style = column.old.header_style or take(style)
                else:
                    style = column.old.style if column.format == column.old.format else take(style, column.old.style)
            else:
                style = take(style)
            return f'<c r="{cell[1]}{row}" s="{style}"'

        xml = re.sub(
            r'(?<=<cfRule type="expression" dxfId=")\d+', lambda found: self._take_highlight(styles, int(found[0])), xml
        )
        return STYLED_CELL.sub(restyled, xml)

    def _take_highlight(self, styles: Element, number: int) -> str:
        """Return the number of a copy of the blank's conditional format."""
        root = self._root(self.package.shared["styles"])
        if not _children(root, "dxfs"):
            root.insertBefore(_new(root, "dxfs"), _children(root, "cellXfs", "cellStyles")[-1].nextSibling)
        return str(_index(_children(root, "dxfs")[0], _imported(root, styles.findall("{*}dxfs/*")[number])))

    def _take_style(self, styles: Element, style: Element, base: int) -> int:
        """Return the number of a copy of the blank's style; or of this workbook's `base` with its number format."""
        root = self._root(self.package.shared["styles"])
        own = _children(root, "cellXfs")[0]
        copy = _children(own, "xf")[base].cloneNode(True) if base else _imported(root, style)
        for kind in () if base else ("font", "fill", "border"):
            if id := int(style.attrib[f"{kind}Id"]):
                part = _imported(root, styles.findall(f"{{*}}{kind}s/*")[id])
                copy.setAttribute(f"{kind}Id", str(_index(_children(root, f"{kind}s")[0], part)))
        format = style.attrib["numFmtId"]
        for defined in styles.iterfind(f"{{*}}numFmts/*[@numFmtId='{format}']"):
            format = _format_id(root, defined.attrib["formatCode"])
        copy.setAttribute("numFmtId", format)
        copy.setAttribute("applyNumberFormat", "1")
        return _index(own, copy)

    def _take_links(self, blank: XlsxPackage, source: str, part: str) -> None:
        """Copy the parts that `source` links to, its drawing and charts, under free names, and link `part` to them."""
        if not (links := blank.links(source)):
            return
        document = minidom.parseString(blank.archive.read(links_part(source)))
        types, content_types = self._root(_TYPES), blank.tree(_TYPES)
        for entry in document.getElementsByTagName("Relationship"):
            linked = links[entry.getAttribute("Id")].part
            names = (re.sub(r"\d+(?=\.xml$)", str(number), linked) for number in count(1))
            name = next(candidate for candidate in names if self._is_free(candidate))
            self._replaced[name] = blank.archive.read(linked)
            entry.setAttribute("Target", posixpath.relpath(name, posixpath.dirname(part)))
            for type in content_types.iterfind(f"*[@PartName='/{linked}']"):
                types.appendChild(_new(types, "Override", **type.attrib | {"PartName": f"/{name}"}))
            self._take_links(blank, linked, name)
        self._replaced[links_part(part)] = document.toxml("UTF-8")

    def _is_free(self, part: str) -> bool:
        return self._replaced[part] is None if part in self._replaced else part.lower() not in self.package.parts

    def _take_names(self, blank: XlsxPackage, sheet: str) -> None:
        """Copy the names by which the sheet knows its filter and the row to print on each page.

        Its old print area goes too, since it would leave the new rows unprinted.
        """
        book = self._root(self.package.main)
        tabs = [tab.getAttribute("name").lower() for tab in _children(_children(book, "sheets")[0], "sheet")]
        place = str(tabs.index(sheet.lower()))
        for names in _children(book, "definedNames"):
            for old in _children(names, "definedName"):
                if old.getAttribute("name").startswith("_xlnm.") and old.getAttribute("localSheetId") == place:
                    names.removeChild(old)
            if not _children(names, "definedName"):
                book.removeChild(names)
        for name in blank.book.iterfind(f"{{*}}definedNames/*[@localSheetId='{list(blank.tabs).index(sheet)}']"):
            if not _children(book, "definedNames"):
                above = _children(book, "sheets", "functionGroups", "externalReferences")[-1]
                book.insertBefore(_new(book, "definedNames"), above.nextSibling)
            names = _children(book, "definedNames")[0]
            names.appendChild(_imported(book, name)).setAttribute("localSheetId", place)

    def _add(self, name: str, hidden: bool) -> str:
        sheets = _children(self._root(self.package.main), "sheets")[0]
        links, types = self._root(links_part(self.package.main)), self._root(_TYPES)
        ids = {link.getAttribute("Id") for link in _children(links, "Relationship")}
        for number in count(1 + max(int(tab.getAttribute("sheetId")) for tab in _children(sheets, "sheet"))):
            id, target = f"rIdSheet{number}", f"worksheets/sheet{number}.xml"
            part = posixpath.join(posixpath.dirname(self.package.main), target)
            if id not in ids and not {part.lower(), links_part(part).lower()} & self.package.parts.keys():
                break
        sheets.appendChild(_new(sheets, "sheet", name=name, sheetId=number, **{"xmlns:r": _LINKS, "r:id": id}))
        if hidden:
            sheets.lastChild.setAttribute("state", "hidden")
        links.appendChild(_new(links, "Relationship", Id=id, Type=f"{_LINKS}/worksheet", Target=target))
        types.appendChild(_new(types, "Override", PartName=f"/{part}", ContentType=_SHEET_TYPE))
        return part

    def _clear(self, name: str) -> str:
        kind, part = self.package.tabs[name].link
        links = self.package.links(part).values()
        attached = [link for link in links if link.kind not in ("hyperlink", "printerSettings")]
        if kind != "worksheet" or not all(link.kind == "drawing" and self._is_ours(link.part) for link in attached):
            self._refuse(f"sheet '{name}' has a chart, picture, comment, Excel table or the like, which would be lost")
        for link in attached:
            self._remove_with_linked(link.part)
        book, mark = self._root(self.package.main), replacement_mark(name)
        if not any(child.nodeValue == mark for child in book.childNodes):
            book.appendChild(book.ownerDocument.createComment(mark))
        self._remove(part)
        self._cleared.add(part)
        # This lists the cells with formulas. Excel makes it anew if it is missing, but takes a stale one for damage.
        if chain := self.package.shared.pop("calcChain", None):
            self._remove(chain)
            for root, key, end in (
                (self._root(links_part(self.package.main)), "Type", "/calcChain"),
                (self._root(_TYPES), "ContentType", ".calcChain+xml"),
            ):
                for entry in root.getElementsByTagName("*"):
                    if entry.getAttribute(key).endswith(end):
                        root.removeChild(entry)
        return part

    def _is_ours(self, drawing: str) -> bool:
        """Return whether the drawing holds only charts that pipecfg made."""
        shapes = self.package.tree(drawing).iterfind(".//{*}cNvPr")
        return all(shape.get("name") == CHART_NAME for shape in shapes)

    def _remove_with_linked(self, part: str) -> None:
        self._remove(part)
        for entry in _children(types := self._root(_TYPES), "Override"):
            if entry.getAttribute("PartName").lower() == f"/{part.lower()}":
                types.removeChild(entry)
        for link in self.package.links(part).values():
            if link.kind != "image":  # which other parts may use too
                self._remove_with_linked(link.part)

    def _recalculate(self) -> None:
        """Ask Excel to recalculate on opening, since formulas on other sheets may depend on the new one."""
        book = self._root(self.package.main)
        if not _children(book, "calcPr"):
            above = _children(book, "sheets", "functionGroups", "externalReferences", "definedNames")[-1]
            book.insertBefore(_new(book, "calcPr"), above.nextSibling)
        _children(book, "calcPr")[0].setAttribute("fullCalcOnLoad", "1")

    def _root(self, part: str) -> Any:
        stored = self.package.parts[part.lower()]
        if stored not in self._changed:
            self._changed[stored] = minidom.parseString(self.package.archive.read(stored))
        return self._changed[stored].documentElement

    def _remove(self, part: str) -> None:
        """Remove the part and its links."""
        for name in (part, links_part(part)):
            if stored := self.package.parts.get(name.lower()):
                self._replaced[stored] = None

    def _refuse(self, reason: str) -> NoReturn:
        raise DataError(f"cannot write a sheet into {self.label}: {reason}. Write to another sheet or file")


def _format_id(styles: Any, code: str) -> str:
    """Return the id of a number format, adding it to the styles if it is not there."""
    if not _children(styles, "numFmts"):
        styles.insertBefore(_new(styles, "numFmts"), styles.firstChild)
    formats = _children(styles, "numFmts")[0]
    for known in _children(formats, "numFmt"):
        if known.getAttribute("formatCode") == code:
            return str(known.getAttribute("numFmtId"))
    taken = [int(defined.getAttribute("numFmtId")) for defined in styles.getElementsByTagNameNS("*", "numFmt")]
    id = max([_FIRST_OWN_FORMAT - 1, *taken]) + 1
    _index(formats, _new(styles, "numFmt", numFmtId=id, formatCode=code))
    return str(id)


def _children(parent: Any, *names: str) -> list[Any]:
    return [child for child in parent.childNodes if child.localName in names]


def _new(relative: Any, tag: str, /, **attributes: object) -> Any:
    """Create an element in the namespace of `relative`."""
    name = f"{relative.prefix}:{tag}" if relative.prefix else tag
    element = relative.ownerDocument.createElementNS(relative.namespaceURI, name)
    for key, value in attributes.items():
        element.setAttribute(key, str(value))
    return element


def _imported(relative: Any, element: Element) -> Any:
    """Copy an element of the blank workbook into the namespace of `relative`."""
    copy = _new(relative, element.tag.rpartition("}")[2], **element.attrib)
    for child in element:
        copy.appendChild(_imported(relative, child))
    if element.text:
        copy.appendChild(relative.ownerDocument.createTextNode(element.text))
    return copy


def _index(parent: Any, element: Any) -> int:
    """Return the element's index among the parent's children, adding it if it is not there."""
    entries = [child.toxml() for child in parent.childNodes if child.nodeType == child.ELEMENT_NODE]
    if element.toxml() in entries:
        return entries.index(element.toxml())
    parent.appendChild(element)
    parent.setAttribute("count", str(len(entries) + 1))
    return len(entries)


def old_columns(package: XlsxPackage, sheet: str, names: Sequence[str]) -> dict[str, OldColumn]:
    """Return the old column for each name: the one of that name, or else the one in its place if that has none."""
    tab = next((title for title in package.tabs if title.lower() == sheet.lower()), None)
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
