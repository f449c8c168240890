"""Saves a table as Excel does, with shared strings. It puts the XML together itself, since libraries take minutes."""

import io
import zipfile
from datetime import date

import polars as pl
import xlsxwriter

SHEET, STRINGS = "xl/worksheets/sheet1.xml", "xl/sharedStrings.xml"
DAYS_BEFORE_1970 = 25_569


def save_sheet(rows, path):
    """The table has up to 26 columns of numbers, dates and text that needs no escapes, and no nulls."""
    with xlsxwriter.Workbook(blank := io.BytesIO()) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, rows.columns)
        sheet.write(1, 0, date.today(), book.add_format({"num_format": "yyyy-mm-dd"}))  # which becomes style 1
    texts = pl.concat([pl.Series(rows.columns), *rows.select(pl.col(pl.String))]).unique(maintain_order=True)
    number, cells = pl.col("index"), []
    for letter, (name, dtype) in zip("ABCDEFGHIJKLMNOPQRSTUVWXYZ", rows.schema.items(), strict=False):
        attribute, value = "", pl.col(name)
        if dtype == pl.String:
            attribute, value = ' t="s"', value.cast(pl.Enum(texts)).to_physical()
        elif dtype == pl.Date:
            attribute, value = ' s="1"', value.to_physical() + DAYS_BEFORE_1970
        cells.append(pl.format(f'<c r="{letter}{{}}"{attribute}><v>{{}}</v></c>', number, value))
    line = pl.format('<row r="{}">{}</row>', number, pl.concat_str(cells))
    lines = rows.with_row_index(offset=2).select(line).to_series()
    items = '<si><t xml:space="preserve">' + texts + "</t></si>"

    with zipfile.ZipFile(blank) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as new:
        for name in old.namelist():
            xml = old.read(name).decode()
            if name == SHEET:
                head = xml.partition('<row r="2"')[0].replace(f'{letter}2"', f'{letter}{len(rows) + 1}"')
                xml = head + lines.str.join()[0] + xml.rpartition("</row>")[2]
            elif name == STRINGS:
                xml = f"{xml.partition(' count=')[0]}>{items.str.join()[0]}</sst>"
            new.writestr(name, xml)
