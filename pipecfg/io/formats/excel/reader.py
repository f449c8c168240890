"""Opens a workbook, and picks the sheets that a `read` asks for."""

import io
import re
import zipfile
from collections.abc import Iterator, Sequence

from pipecfg.errors import DataError, UsageError
from pipecfg.io.archives import ALWAYS_ALLOWED_BYTES, MAX_EXPANSION
from pipecfg.io.files import File
from pipecfg.io.formats.csv.sheet import CsvSheet
from pipecfg.io.formats.excel.cells import Cells, Workbook, without_covered
from pipecfg.io.formats.excel.fastexcel_workbook import FastexcelWorkbook
from pipecfg.io.formats.excel.ods import OdsWorkbook
from pipecfg.io.formats.excel.package import XlsxPackage, explain_damage
from pipecfg.io.formats.excel.worksheet import Worksheet
from pipecfg.io.formats.excel.xlsx import XlsxWorkbook
from pipecfg.io.inference.sheets import Sheet
from pipecfg.io.inference.source import TextSource
from pipecfg.io.read_options import ReadOptions

_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"  # an xls file, or the wrapping of an encrypted xlsx
_BARE_XLS = re.compile(rb"\x09[\0\2\4\x08][\4\6\x08\x10]\0")  # the first record of one without that wrapping

_COVER_NAME = re.compile(
    r"[\W\d_]*(cover|title|front|(table.of.)?contents|notes|read.?me|about|info(rmation)?|intro(duction)?"
    r"|instructions|metadata)(.?(sheet|page))?\W*",
    re.IGNORECASE,
)


def open_excel(label: str, files: Sequence[File], options: ReadOptions) -> TextSource:
    sheets = [sheet for file in files for sheet in _sheets(file, options, len(files) > 1)]
    source = TextSource(label, sheets, options)
    if files[0].is_preview:  # the library parses a sheet whole, and the step that needs its cells may never run
        for sheet in sheets:
            if isinstance(sheet, Worksheet):
                sheet.spill()
    return source


def _sheets(file: File, options: ReadOptions, several: bool) -> Iterator[Sheet]:
    book = open_workbook(file, options.encoding)
    if book is None:
        options.refuse(f"{file.label}, which holds CSV text", "sheet")
        yield CsvSheet(file, options, {})
        return
    options.refuse("workbooks", "separator", "multiline")
    if isinstance(book, FastexcelWorkbook):
        options.refuse("workbooks other than xls", "encoding")
    found = False
    candidates = _candidates(file.label, book, options.sheet)
    for name in candidates:
        cells = without_covered(book.cells(name))
        if cells.listed.height:
            found = True
            if options.sheet is None and _is_cover(name, cells):
                _refuse_cover(file.label, book, name, _width(cells), candidates)
            yield Worksheet(file, name, f"{file.label}/{name}" if several else name, cells, options)
            if options.sheet != "*":
                return
    if not found:
        where = "no visible sheet has any" if options.sheet in (None, "*") else f"sheet '{options.sheet}' has no"
        raise DataError(f"{file.label} is empty: {where} values (its sheets: {', '.join(book.names)})")


def _width(cells: Cells) -> int:
    """Return the largest number of values in one row."""
    return max(cells.listed["row"].unique_counts(), default=0)


def _is_cover(name: str, cells: Cells) -> bool:
    """Return whether the sheet is named like a cover, or holds only lines of text of which the first is a title."""
    if _COVER_NAME.fullmatch(name):
        return True
    return _width(cells) == 1 and (cells.listed.height == 1 or " " in cells.listed.sort("row")["text"][0].strip())


def _refuse_cover(label: str, book: Workbook, name: str, width: int, later: Iterator[str]) -> None:
    for other in later:
        if _width(book.cells(other)) >= max(width, 2):
            raise UsageError(
                f"{label} begins with sheet '{name}', which looks like a cover or notes; "
                f"set `sheet:` to one of {', '.join(book.names)}"
            )


def _candidates(label: str, book: Workbook, wanted: str | None) -> Iterator[str]:
    if wanted is None or wanted == "*":
        return filter(book.is_visible, book.names)
    alike = [name for name in book.names if name.strip().casefold() == wanted.strip().casefold()]
    if wanted not in book.names and len(alike) != 1:
        raise UsageError(f"{label} has no sheet '{wanted}' (there are: {', '.join(book.names)})", wanted, book.names)
    return iter([wanted] if wanted in book.names else alike)


def open_workbook(file: File, encoding: str | None = None) -> Workbook | None:
    """Open a workbook by its content. Return None for plain text, which many programs export under such names."""
    content = file.content()
    if content.startswith(_COMPOUND_FILE) or _BARE_XLS.match(content):
        if "EncryptedPackage".encode("utf-16-le") in content:
            raise DataError(f"{file.label} is protected by a password; save a copy without one")
        from pipecfg.io.formats.excel.xls import XlsWorkbook

        return XlsWorkbook(file.label, content, encoding)
    if content.startswith(b"PK"):
        with explain_damage(file.label):
            archive = zipfile.ZipFile(io.BytesIO(content))
            if sum(part.file_size for part in archive.infolist()) > max(
                ALWAYS_ALLOWED_BYTES, file.size * MAX_EXPANSION
            ):
                raise DataError(f"{file.label} expands to over {MAX_EXPANSION} times its size, which is the limit")
            if "content.xml" in archive.namelist():
                return OdsWorkbook(file.label, content, archive)
            if "xl/workbook.bin" in archive.namelist():
                return FastexcelWorkbook(file.label, content)
            return XlsxWorkbook(file.label, content, XlsxPackage(archive))
    if content[:1000].replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n").startswith((b"<", b"MIME-Version")):
        raise DataError(f"{file.label} holds HTML or XML, not a workbook; open it in Excel and save it as xlsx")
    return None
