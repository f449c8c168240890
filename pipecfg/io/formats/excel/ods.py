"""Reads an ods file's cells with fastexcel, and takes its merged ranges from the XML."""

from dataclasses import replace
from functools import cached_property
from xml.etree import ElementTree
from zipfile import ZipFile

from pipecfg.io.formats.excel.cells import Area, Cells
from pipecfg.io.formats.excel.fastexcel_workbook import FastexcelWorkbook
from pipecfg.io.formats.excel.package import explain_damage

_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


class OdsWorkbook(FastexcelWorkbook):
    def __init__(self, label: str, content: bytes, archive: ZipFile) -> None:
        super().__init__(label, content)
        self._archive = archive

    def cells(self, name: str) -> Cells:
        return replace(super().cells(name), merges=self._merges.get(name, ()))

    @cached_property
    def _merges(self) -> dict[str | None, list[Area]]:
        with explain_damage(self._label):
            xml = self._archive.read("content.xml")
            sheets = ElementTree.fromstring(xml).iter(f"{_TABLE}table") if b"-spanned=" in xml else ()
            return {sheet.get(f"{_TABLE}name"): _merged_ranges(sheet) for sheet in sheets}


def _merged_ranges(sheet: ElementTree.Element) -> list[Area]:
    def count(element: ElementTree.Element, what: str) -> int:
        return int(element.get(f"{_TABLE}number-{what}", 1))

    merges, top = [], 1
    for row in sheet.iter(f"{_TABLE}table-row"):
        left = 1
        for cell in row:
            height, width = count(cell, "rows-spanned"), count(cell, "columns-spanned")
            if height * width > 1:
                merges.append(Area(range(top, top + height), range(left, left + width)))
            left += count(cell, "columns-repeated")
        top += count(row, "rows-repeated")
    return merges
