"""Changes a workbook's lists and styles for a new sheet.

They are made with minidom, which keeps the prefixes of namespaces; Excel relies on them.
"""

import posixpath
from itertools import count
from typing import Any, NoReturn
from xml.dom import minidom

from pipecfg.errors import DataError
from pipecfg.io.formats.excel.package import XlsxPackage, links_part
from pipecfg.io.formats.excel.sheet_xml import FORMATS, HEADER, MAIN
from pipecfg.io.formats.excel.stale import replacement_mark

_LINKS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
_SHEET_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml.worksheet+xml"
_TYPES = "[Content_Types].xml"
_FIRST_OWN_FORMAT = 164


class WorkbookEditor:
    def __init__(self, label: str, package: XlsxPackage) -> None:
        self.label, self.package = label, package
        self.changed: dict[str, minidom.Document] = {}
        self.removed: set[str | None] = set()
        if package.book.tag != f"{{{MAIN}}}workbook" or "styles" not in package.shared:
            self._refuse("it is not an ordinary xlsx workbook")
        if any(part.startswith("_xmlsignatures/") for part in package.parts):
            self._refuse("that would break its signature")

    def prepare_sheet(self, name: str) -> str:
        """Add or empty the sheet of this name, and return the part in which to write it."""
        old = next((each for each in self.package.tabs if each.lower() == name.lower()), None)
        part = self._add(name) if old is None else self._clear(old)
        self._recalculate()
        return part

    def styles(self) -> dict[str, int]:
        """Return the numbers of the styles that sheets are written in. Those of an earlier write are reused."""
        root = self._root(self.package.shared["styles"])
        fonts, styles = _children(root, "fonts")[0], _children(root, "cellXfs")[0]
        if not _children(root, "numFmts"):
            root.insertBefore(_new(root, "numFmts"), root.firstChild)
        formats = _children(root, "numFmts")[0]
        bold = _children(fonts, "font")[0].cloneNode(True)
        if not _children(bold, "b"):
            bold.insertBefore(_new(root, "b"), bold.firstChild)
        plain = {"numFmtId": 0, "fontId": 0, "fillId": 0, "borderId": 0}
        numbers = {HEADER: _index(styles, _new(root, "xf", **plain | {"fontId": _index(fonts, bold)}, applyFont=1))}
        taken = [int(each.getAttribute("numFmtId")) for each in root.getElementsByTagNameNS("*", "numFmt")]
        free = count(max([_FIRST_OWN_FORMAT - 1, *taken]) + 1)
        known = {
            each.getAttribute("formatCode"): each.getAttribute("numFmtId") for each in _children(formats, "numFmt")
        }
        for kind, code in FORMATS.items():
            id = known.get(code) or next(free)
            if code not in known:
                _index(formats, _new(root, "numFmt", numFmtId=id, formatCode=code))
            numbers[kind] = _index(styles, _new(root, "xf", **plain | {"numFmtId": id}, applyNumberFormat=1))
        return numbers

    def _add(self, name: str) -> str:
        sheets = _children(self._root(self.package.main), "sheets")[0]
        links, types = self._root(links_part(self.package.main)), self._root(_TYPES)
        ids = {each.getAttribute("Id") for each in _children(links, "Relationship")}
        for number in count(1 + max(int(each.getAttribute("sheetId")) for each in _children(sheets, "sheet"))):
            id, target = f"rIdSheet{number}", f"worksheets/sheet{number}.xml"
            part = posixpath.join(posixpath.dirname(self.package.main), target)
            if id not in ids and not {part.lower(), links_part(part).lower()} & self.package.parts.keys():
                break
        sheets.appendChild(_new(sheets, "sheet", name=name, sheetId=number, **{"xmlns:r": _LINKS, "r:id": id}))
        links.appendChild(_new(links, "Relationship", Id=id, Type=f"{_LINKS}/worksheet", Target=target))
        types.appendChild(_new(types, "Override", PartName=f"/{part}", ContentType=_SHEET_TYPE))
        return part

    def _clear(self, name: str) -> str:
        kind, part = self.package.tabs[name].link
        attached = {link.kind for link in self.package.links(part).values()} - {"hyperlink", "printerSettings"}
        if attached or kind != "worksheet":
            self._refuse(f"sheet '{name}' has a chart, picture, comment, Excel table or the like, which would be lost")
        book, mark = self._root(self.package.main), replacement_mark(name)
        if not any(child.nodeValue == mark for child in book.childNodes):
            book.appendChild(book.ownerDocument.createComment(mark))
        self._remove(part)
        self._remove(links_part(part))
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

    def _recalculate(self) -> None:
        """Ask Excel to recalculate on opening, since formulas on other sheets may depend on the new one."""
        book = self._root(self.package.main)
        if not _children(book, "calcPr"):
            above = _children(book, "sheets", "functionGroups", "externalReferences", "definedNames")[-1]
            book.insertBefore(_new(book, "calcPr"), above.nextSibling)
        _children(book, "calcPr")[0].setAttribute("fullCalcOnLoad", "1")

    def _root(self, part: str) -> Any:
        stored = self.package.parts[part.lower()]
        if stored not in self.changed:
            self.changed[stored] = minidom.parseString(self.package.archive.read(stored))
        return self.changed[stored].documentElement

    def _remove(self, part: str) -> None:
        self.removed.add(self.package.parts.get(part.lower()))

    def _refuse(self, reason: str) -> NoReturn:
        raise DataError(f"cannot write a sheet into {self.label}: {reason}. Write to another sheet or file")


def _children(parent: Any, *names: str) -> list[Any]:
    return [child for child in parent.childNodes if child.localName in names]


def _new(relative: Any, tag: str, /, **attributes: object) -> Any:
    """Create an element in the namespace of `relative`."""
    name = f"{relative.prefix}:{tag}" if relative.prefix else tag
    element = relative.ownerDocument.createElementNS(relative.namespaceURI, name)
    for key, value in attributes.items():
        element.setAttribute(key, str(value))
    return element


def _index(parent: Any, element: Any) -> int:
    """Return the element's index among the parent's children, adding it if it is not there."""
    entries = [child.toxml() for child in parent.childNodes if child.nodeType == child.ELEMENT_NODE]
    if element.toxml() in entries:
        return entries.index(element.toxml())
    parent.appendChild(element)
    parent.setAttribute("count", str(len(entries) + 1))
    return len(entries)
