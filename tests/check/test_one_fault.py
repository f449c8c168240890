"""One slip makes one fault, at its own line."""

import pytest


def test_a_missing_file_is_not_taken_for_one_with_a_similar_name(project):
    project.write("orders.csv", "id\n1\n")
    [(line, message)] = project.faults("- read: orders2.csv\n- filter: amount > 1\n")
    assert line == 2 and "orders.csv" in message


@pytest.mark.parametrize(
    ("indents", "line"), [((7, 6, 6), 3), ((5, 6, 6), 3), ((8, 6, 6), 3), ((7, 6), 3), ((6, 5, 6), 4), ((6, 7), 4)]
)
def test_a_bad_indent_is_found_on_its_line(project, indents, line):
    steps = "".join(f"{' ' * indent}- limit: 1\n" for indent in indents)
    assert [each for each, _ in project.faults(f"pipeline:\n  - job:\n{steps}")] == [line]


def test_a_list_is_set_as_text(project):
    config = "environment: {regions: [East], pattern: x}\npipeline:\n- use: {value: ['${regions}', '${pattern}']}\n"
    values = {"regions": "[North, 7]", "pattern": "[a-z]"}
    assert project.result(config, environment=values) == [["North", 7], "[a-z]"]
    [(_, message)] = project.faults(config, environment={"regions": "[North"})
    assert "set for 'regions' cannot be read" in message


def test_an_unknown_column_of_a_sheet_in_a_job_without_input(project):
    write = "write: {path: a.xlsx, sheets: {A: {table: 'context:rows', totals: [zebra]}}}"
    [(line, message)] = project.faults(f"pipeline:\n- rows: [use: [n: 1]]\n- report: [{write}]\n")
    assert line == 3 and "unknown column 'zebra'" in message
