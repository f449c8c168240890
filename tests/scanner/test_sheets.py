"""The scanner lists the cells of a worksheet as fastexcel and the patterns for its XML do, or gives up."""

import io
import os
import random
import zipfile

import pytest
import xlsxwriter

from pipecfg import scanner
from pipecfg.errors import DataError
from pipecfg.formats.excel import scanned
from pipecfg.formats.excel.package import XlsxPackage
from pipecfg.formats.excel.xlsx import XlsxWorkbook

IN_CI = os.environ.get("CI") == "true"
pytestmark = pytest.mark.skipif(scanner.native is None and not IN_CI, reason="the scanner is not built")

FORMATS = ["yyyy-mm-dd", "yyyy-mm-dd hh:mm", "[h]:mm", "00000", "0.00 USD", "0.00"]
NUMBERS = ["0", "-0", "7", "-12", "45355", "45355.75", "0.5", "60", "1.50", "2.0", "0.0001", "0.00001", "1E-3", "1e+20"]
NUMBERS += ["999999999999999", "12345678901234567", "0.10000000000000001", "1234567.12345678", "0.0000012", "-0.25"]
TEXTS = [
    "a",
    "",
    " ",
    " a b ",
    "thirteen byte",
    "é日本😀",
    "a\r\nb\rc\n",
    "&amp;lt;&gt;&quot;&apos;",
    "&#10;&#x20AC;&#32;",
]
TEXTS += ["_x000D_", "_x005F_x0041_", "a_b_x12_", "_x20ac__x0000_", "12", "0", "NULL", "2024-01-01 00:00:00", "\u00a0"]
FORMULAS = ['<f>A1&amp;"/"</f>', '<f t="shared" si="0"/>', '<f t="array" ref="A1">1</f>\n']
ODD = ["><v>007</v>", "><v> 1</v>", "><v>x</v>", ' t="d"><v>2024-01-01</v>', ' t="e"><v>#SPILL!</v>', ' t="b"><v>2</v>']
ODD += [
    ' t="s"><v>9999</v>',
    ' t="str"><v><![CDATA[a]]></v>',
    ' t="str"><v>&nbsp;</v>',
    ' t="str"><v>_xD83D__xDE00_</v>',
]
ODD += ["><!-- a --><v>1</v>", "><is><t>a</t></is>", ' t="inlineStr"><v>a</v>', '><v>1</v></c><c r="A1"><v>2</v>']
ODD += ["><v>1</v></c><c><v>2</v>", "><v>1</v></c><c><v>2.5</v>", "><v>1", ' t="s"><f>1</f><v>0</v>']


def runs(dice):
    def text():
        return f"""<t{dice.choice(["", ' xml:space="preserve"'])}>{dice.choice(TEXTS)}</t>"""

    rich = f'<r>{text()}</r>\n<r><rPr><b/><sz val="9"/></rPr>{text()}</r>'
    return dice.choice([text(), text(), rich, "<t/>", f'{text()}<rPh sb="0"><t>ア</t></rPh><phoneticPr fontId="1"/>'])


def content(dice, has_results):
    style, formula = dice.choice(["", f' s="{dice.randrange(len(FORMATS) + 2)}"']), dice.choice(FORMULAS)
    number, text = dice.choice(NUMBERS), dice.choice(TEXTS)
    forms = [f"><v>{number}</v>", f' t="n">\n <v>{number}</v>\n', f' t="s"><v>{dice.randrange(20)}</v>'] * 2
    forms += [f' t="inlineStr"><is>{runs(dice)}</is>', ' t="b"><v>1</v>', ' t="b"><v>0</v>', ' t="e"><v>#N/A</v>', ">"]
    forms += [f">{formula}", f">{formula}<v/>", f' t="str">{formula}<v></v>', f">{formula}<v>0</v>", "><v></v>"]
    if has_results:
        forms += [f">{formula}<v>{number}</v>", f' t="str">{formula}<v>{text}</v>', f' t="e">{formula}<v>#REF!</v>']
        forms += [f' t="b">{formula}<v>0</v>']
    return style + dice.choice(forms)


def workbook(dice, odd=None):
    has_results = dice.random() < 0.7
    cells = [[f'<c r="{x}{y}"{content(dice, has_results)}</c>' for x in ("B", "C", "AA")] for y in range(2, 40)]
    cells.append([f'<c r="A50"{odd}</c>' if odd else '<c r="A50" s="1"/>'])
    rows = "".join(f'<row spans="1:3" x:y="a/b">{"".join(row)}</row>' for row in cells)
    rows = "".join(f'<row r="{y}"{row}' for y, row in enumerate(rows.split("<row")[1:], 2))
    return packed(f'{rows}<row r="60"/>', f"<sst><si/>{''.join(f'<si>{runs(dice)}</si>' for _ in range(20))}</sst>")


def packed(rows, strings="<sst></sst>", by_library=True):
    with xlsxwriter.Workbook(blank := io.BytesIO()) as book:
        book.set_calc_mode("auto", None if by_library else 191029)
        sheet = book.add_worksheet("S")
        for column, format in enumerate(FORMATS):
            sheet.write(0, column, "a", book.add_format({"num_format": format}))
    parts = {
        "xl/worksheets/sheet1.xml": f"<worksheet><sheetData>{rows}</sheetData>"
        '<mergeCells><mergeCell ref="B2:C2"/></mergeCells></worksheet>',
        "xl/sharedStrings.xml": strings,
    }
    with zipfile.ZipFile(blank) as old, zipfile.ZipFile(saved := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(name, parts.get(name) or old.read(name))
    return saved.getvalue()


def cells_of(content):
    try:
        cells = XlsxWorkbook("in.xlsx", content, XlsxPackage(zipfile.ZipFile(io.BytesIO(content)))).cells("S")
    except DataError as error:
        return str(error)
    return cells.listed.schema, sorted(cells.listed.rows()), cells.merges


@pytest.mark.parametrize("seed", range(12))
def test_usual_cells(monkeypatch, seed):
    content = workbook(random.Random(seed))
    with monkeypatch.context() as patch:
        patch.setattr(scanned, "BLOCK_BYTES", [100, 2000, 1 << 20][seed % 3])
        patch.delattr(XlsxWorkbook, "_parsed")
        found = cells_of(content)
    monkeypatch.setattr(scanner, "native", None)
    assert len(found[1]) > 50
    assert found == cells_of(content)


@pytest.mark.parametrize("odd", ODD)
def test_odd_cells(monkeypatch, odd):
    content = workbook(random.Random(odd), odd)
    found = cells_of(content)
    monkeypatch.setattr(scanner, "native", None)
    assert found == cells_of(content)


@pytest.mark.parametrize(
    ("cell", "by_library", "texts"),
    [
        ('t="b"><f>1=2</f><v>0</v>', True, ["=", "="]),
        ('t="b"><f>1=2</f><v>0</v>', False, ["0", "false"]),
        ('t="str"><f>"false"</f><v>false</v>', True, ["0", "false"]),
        ('t="str"><f>""</f><v xml:space="preserve"></v>', False, ["0"]),
    ],
)
def test_which_formulas_have_a_saved_value(monkeypatch, cell, by_library, texts):
    content = packed(f'<row r="1"><c r="A1"><f>1+1</f><v>0</v></c><c r="B1" {cell}</c></row>', by_library=by_library)
    found = cells_of(content)
    assert [text for _, _, text, _ in found[1]] == texts
    monkeypatch.setattr(scanner, "native", None)
    assert found == cells_of(content)


def test_a_sheet_without_shared_strings_is_scanned_whatever_their_xml(monkeypatch):
    monkeypatch.delattr(XlsxWorkbook, "_parsed")
    content = packed('<row r="1"><c r="A1" t="inlineStr"><is><t>a</t></is></c></row>', '<sst count="0"/>')
    assert [text for _, _, text, _ in cells_of(content)[1]] == ["a"]


def test_shared_strings_that_the_scanner_gives_up_at_are_still_read():
    content = packed('<row r="1"><c r="A1" t="s"><v>0</v></c></row>', "<sst><si><t>a</t><!-- b --></si></sst>")
    assert [text for _, _, text, _ in cells_of(content)[1]] == ["a"]


def test_xml_that_is_cut_off_is_not_taken():
    dice = random.Random(0)
    for _ in range(200):
        cell, item = f'<c r="A1"{content(dice, True)}</c>'.encode(), f"<si>{runs(dice)}</si>".encode()
        assert not any(scanner.scan_cells(cell[:end], b"\0\1") for end in range(1, len(cell)))
        assert all(scanner.scan_strings(item[:end]) is None for end in range(1, len(item)))
