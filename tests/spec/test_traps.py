import pytest


@pytest.mark.parametrize(
    ("step", "cure"),
    [
        ("- read: {path: ${dir}/in.csv}", '- read: {path: "${dir}/in.csv"}'),
        ("- select: [x, ${column}]", '[x, "${column}"]'),
        ("- derive: {v: round(x, 2), w: x}", '{v: "round(x, 2)", w: x}'),
        ("- {filter: name in ('a', 'b')}", "{filter: \"name in ('a', 'b')\"}"),
        ("- cast: {x: decimal(10,2)}", '{x: "decimal(10,2)"}'),
        ("- derive: {\n    v: round(x, 2),\n    w: x}", 'v: "round(x, 2)",'),
        ("- read: *.csv", '- read: "*.csv"'),
        ('- filter: "Unit Price" > 1', "- filter: '\"Unit Price\" > 1'"),
        ("- filter: 'a' = name  # why", "- filter: \"'a' = name\""),
        ("- filter: `Unit Price` > 1", '- filter: "`Unit Price` > 1"'),
        ("- now: %Y-%m", '- now: "%Y-%m"'),
        ("- log: Total: 5", '- log: "Total: 5"'),
        ("- log: [1] done", '- log: "[1] done"'),
        ("- derive:\n    unit: 'EUR'", "\"'EUR'\""),
        ("- derive: {unit: 'per 100 kg'}", "\"'per 100 kg'\""),
        ("- derive: {unit: EUR}", "\"'EUR'\""),
        ("- derive: {unit: ''}", "\"''\""),
        ("- derive: {day: '2024-01-31'}", "\"'2024-01-31'\""),
        ("- derive: {zip: 00420}", "\"'00420'\""),
        ('- derive: {p: "Unit Price"}', "'`Unit Price`'"),
        ("- filter: name = 'no #1'", "\"name = 'no #1'\""),
        ("- filter: name = 'no # 1'", "\"name = 'no # 1'\""),
        ("- read: order #1.csv", '"order #1.csv"'),
        ("- cast:\n    x: integer\n    rejects: bad", "'rejects' is an option"),
        ("- check:\n    unique: x\n    rejects: bad", "'rejects' is an option"),
        ("- check: x > 0\n    rejects: bad", "an option lines up"),
        ("- check: x > 0\n- rejects: bad", "with no dash"),
        ("- sort:\n  by: x", "indent it further"),
        ("- sort:\n\tby: x", "has a tab"),
        ('- read: "C:\\data\\in.csv"', "use single quotes"),
        ("- select: [x, name\n- limit: 1", "is it closed?"),
    ],
)
def test_each_trap_gets_one_fault_that_shows_the_cure(project, step, cure):
    project.write("in.csv", "x,name,Unit Price\n1.5,a,2\n")
    ((line, message),) = project.faults(f"environment: {{dir: ., column: name}}\npipeline:\n- read: in.csv\n{step}")
    assert cure in message and 4 <= line <= 4 + step.count("\n")


def test_the_faults_after_a_trap_are_found_too(project):
    project.write("in.csv", "amount\n1\n")
    faults = project.faults("- read: *.csv\n- derive: {v: round(amount, 2)}\n- sort: amont")
    assert [line for line, _ in faults] == [2, 3, 4]


@pytest.mark.parametrize("first", ["use: [{a: 1}]", "select: [a, b]", "use: [1, 2]"])
def test_a_list_of_steps_that_opens_with_a_list(project, first):
    ((line, message),) = project.faults(f"- {first}\n- limit: 1")
    assert line == 2 and ": […]}" in message


def test_a_job_may_be_named_like_a_strategy_and_text_may_hold_a_bracket(project):
    assert project.result("- union:\n  - use: [sad :(, fine]") == ["sad :(", "fine"]
