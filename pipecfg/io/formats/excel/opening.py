"""Tells what a file that is named like a workbook really is."""

import io
import zipfile

from pipecfg.errors import DataError
from pipecfg.io.archives import ALWAYS_ALLOWED_BYTES, MAX_EXPANSION
from pipecfg.io.files import File
from pipecfg.io.formats.excel.cells import Workbook
from pipecfg.io.formats.excel.others import OtherWorkbook
from pipecfg.io.formats.excel.package import Package, readable
from pipecfg.io.formats.excel.xlsx import XlsxWorkbook

_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"  # an xls file, or the wrapping of an encrypted xlsx


def open_workbook(file: File) -> Workbook | None:
    """None for plain text, which many programs export under the name of a workbook."""
    content = file.content()
    if content.startswith(_COMPOUND_FILE):
        if "EncryptedPackage".encode("utf-16-le") in content:
            raise DataError(f"{file.label} is protected by a password; save a copy without one")
        return OtherWorkbook(file.label, content)
    if content.startswith(b"PK"):
        with readable(file.label):
            archive = zipfile.ZipFile(io.BytesIO(content))
            if sum(part.file_size for part in archive.infolist()) > max(
                ALWAYS_ALLOWED_BYTES, file.size * MAX_EXPANSION
            ):
                raise DataError(f"{file.label} expands to over {MAX_EXPANSION} times its size, which is the limit")
            if {"content.xml", "xl/workbook.bin"} & set(archive.namelist()):
                return OtherWorkbook(file.label, content)
            return XlsxWorkbook(file.label, content, Package(archive))
    if content[:1000].replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n").startswith((b"<", b"MIME-Version")):
        raise DataError(f"{file.label} holds HTML or XML, not a workbook; open it in Excel and save it as xlsx")
    return None
