"""The parts of an xlsx file, and how they refer to one another."""

import posixpath
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, NamedTuple
from urllib.parse import unquote
from xml.etree import ElementTree
from xml.parsers.expat import ExpatError
from zipfile import BadZipFile, ZipFile

from pipecfg.errors import DataError

_DAMAGE_ERRORS = (
    *(BadZipFile, zlib.error, EOFError, RuntimeError),
    *(ElementTree.ParseError, ExpatError, LookupError, ValueError, OverflowError),
)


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
        self.from_1904 = any(each.get("date1904") in ("1", "true") for each in self.book.iterfind("{*}workbookPr"))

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
        codes = {**built_in, **{int(each.attrib["numFmtId"]): each.get("formatCode", "") for each in own}}
        return [codes.get(int(style.get("numFmtId", 0)), "") for style in styles.iterfind("{*}cellXfs/{*}xf")]

    def links(self, part: str) -> dict[str, Relationship]:
        if links_part(part).lower() not in self.parts:
            return {}
        links = {}
        for each in self.tree(links_part(part)):
            target = posixpath.join("/", posixpath.dirname(part), unquote(each.attrib["Target"]))
            links[each.attrib["Id"]] = Relationship(
                posixpath.basename(each.attrib["Type"]), posixpath.normpath(target)[1:]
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
