"""A sheet's `subtotals` and `highlight`."""

import openpyxl
import pytest

PEOPLE = "id,team,pay,bonus\n1,IT,90,$1.50\n2,=HR,50,$2.00\n3,IT,70,\n4,,5,$4.00\n"


@pytest.fixture
def write(project):
    project.write("in.csv", PEOPLE)

    def write(words, **options):
        project.result(f"- read: in.csv\n- write: {{path: o.xlsx, {words}}}")
        return openpyxl.load_workbook(project.folder / "o.xlsx", **options)

    return write


def rules(sheet):
    return {str(area.sqref): rule for area in sheet.conditional_formatting for rule in area.rules}


def test_groups_are_gathered_above_their_sums(write):
    sheet = write("subtotals: team, totals: pay").active
    assert [row[:3] for row in sheet.values][1:] == [
        (1, "IT", 90),
        (3, "IT", 70),
        (None, "IT total", "=SUBTOTAL(9,C2:C3)"),
        (2, "=HR", 50),
        (None, "=HR total", "=SUBTOTAL(9,C5:C5)"),
        (4, None, 5),
        (None, "(no value) total", "=SUBTOTAL(9,C7:C7)"),
        (None, "Total", "=SUBTOTAL(9,C2:C8)"),
    ]
    assert [sheet.row_dimensions[row].outlineLevel for row in range(1, 10)] == [0, 1, 1, 0, 1, 0, 1, 0, 0]
    assert sheet["B6"].data_type == "s" and sheet["B4"].font.b and not sheet["B7"].font.b


def test_without_totals_all_amounts_are_summed(write):
    rows = list(write("subtotals: team", data_only=True).active.values)
    assert rows[3] == (None, "IT total", 160, 1.5) and rows[-1] == (None, "Total", 215, 7.5)


@pytest.mark.parametrize("words", ["subtotals: team", "subtotals: id, title: Pay", "subtotals: team, sheet: More"])
def test_the_sheet_reads_back_as_its_table(project, write, words):
    write("sheet: First")
    write(f"{words}, totals: pay, highlight: {{pay: pay > 60}}, chart: {{kind: bar, x: id, y: pay}}")
    sheet = "More" if "More" in words else "Sheet1"
    assert project.json(f"- read: {{path: o.xlsx, sheet: {sheet}}}\n- sort: id") == project.json("- read: in.csv")


def test_a_name_is_no_pattern(project):
    rows = [{"^a$": "x", "n": 1}, {"^a$": "y", "n": 2}]
    project.result("- write: {path: o.xlsx, subtotals: ^a$}", input=rows)
    assert project.json("- read: o.xlsx") == rows


def test_a_chart_leaves_the_subtotals_out(write):
    book = write("subtotals: team, chart: {kind: bar, x: id, y: pay}")
    assert sorted(list(book.worksheets[1].values)[1:]) == [(1, 90), (2, 50), (3, 70), (4, 5)]


def test_a_table_without_rows_has_only_its_names(project):
    project.write("in.csv", PEOPLE)
    step = "write: {path: o.xlsx, subtotals: team, highlight: {pay: pay > 1}}"
    project.result(f"- read: in.csv\n- limit: 0\n- {step}")
    assert list(openpyxl.load_workbook(project.folder / "o.xlsx").active.values) == [("id", "team", "pay", "bonus")]


def test_a_highlight_is_a_conditional_format_also_in_an_old_workbook(project, write):
    old = openpyxl.Workbook()
    fill = openpyxl.styles.PatternFill(bgColor="FF0000FF")
    old.active.conditional_formatting.add("A1", openpyxl.formatting.rule.FormulaRule(["TRUE"], fill=fill))
    old.save(project.folder / "o.xlsx")
    for _ in range(2):
        book = write("sheet: Pay, title: Pay, highlight: {team: bonus >= 2}")
    [(area, rule)] = rules(book["Pay"]).items()
    assert (area, rule.formula, rule.dxf.fill.bgColor.rgb) == ("B4:B7", ["AND(ISNUMBER($D4),($D4>=2.0))"], "FFFFEB9C")
    assert book["Pay"]["D5"].value == 2 and rules(book["Sheet"])["A1"].dxf.fill.bgColor.rgb == "FF0000FF"


def test_a_highlight_does_not_turn_codes_into_numbers(project):
    project.write("in.csv", "zip\n00123\n09999\n")
    [(_, message)] = project.faults("- read: in.csv\n- write: {path: o.xlsx, highlight: {zip: zip > 500}}")
    assert "the value of 'zip', which its cells hold as text; `derive`" in message


def test_a_division_by_an_empty_cell_spoils_no_other_test(write):
    [formula] = rules(write("highlight: {id: pay / bonus > 9 or id = 3}").active)["A2:A5"].formula
    assert formula.startswith("OR(IFERROR(AND(ISNUMBER($C2),ISNUMBER($D2),")


def test_a_value_in_a_condition_stays_text(project):
    config = """
        environment: {who: "a'\\")+1"}
        pipeline:
          - write: {path: o.xlsx, sheets: {highlight: {table: [{s: a}], title: "${who}", highlight: {s: "s = ${who}"}}}}
    """
    project.result(config)
    sheet = openpyxl.load_workbook(project.folder / "o.xlsx").active
    assert rules(sheet)["A4"].formula == ['AND(ISTEXT($A4),EXACT($A4,"a\'"")+1"))'] and sheet["A1"].value == "a'\")+1"


@pytest.mark.parametrize(
    ("words", "says"),
    [
        ("subtotals: taem", "Did you mean 'team'"),
        ("subtotals: pay, totals: pay", "cannot be in `totals`"),
        ("subtotals: team, totals: []", "no column of numbers"),
        ("highlight: {pya: pay > 1}", "Did you mean 'pay'"),
        ("highlight: {pay: pya > 1}", "Did you mean 'pay'"),
        ("highlight: {pay: pay + 1}", "true or false"),
        ("highlight: {pay: team < 'M'}", "the order of text; `derive`"),
        ("highlight: {pay: pay > avg(pay) over ()}", "`derive`"),
    ],
)
def test_faults(project, words, says):
    project.write("in.csv", PEOPLE)
    [(line, message)] = project.faults(f"- read: in.csv\n- write: {{path: o.xlsx, {words}}}")
    assert line == 3 and says in message
