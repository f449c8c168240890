import json
from datetime import date

import pytest

ENVIRONMENT = """
environment:
  n: 3
  release: 1.10
  day: 2024-01-31
  name: ann
  flag: true
  box: {items: [1, 2], keys: k, 2024: y}
  path: ${name}/${n}
pipeline:
  - rows: [{use: [{a: 1}, {a: 2}]}, {limit: 5}]
  - it:
"""


def config(value):
    return f"{ENVIRONMENT}    - use: {json.dumps(value)}"


@pytest.mark.parametrize(
    ("template", "value"),
    [
        ("${n}", 3),
        ("${ n + 1 }", 4),
        ("${n}${n}", "33"),
        ("v${release} ${flag} ${day}", "v1.10 true 2024-01-31"),
        ("${'v' ~ release ~ flag}", "v1.10true"),
        ("${day.year}", 2024),
        ("${[day == '2024-01-31', day < '2024-02-01', '2024-02-01' <= day, today > day]}", [True, True, False, True]),
        ("${box.items}", [1, 2]),
        ("${box.keys}", "k"),
        ("${box.get('absent', 5)}", 5),
        ("${box.absent | default(5)}", 5),
        ("${{'a': '}'}}", {"a": "}"}),
        ("${path}", "ann/3"),
        ("$${n} costs $5 {x}", "${n} costs $5 {x}"),
        ("${name.upper()} ${'%03d' | format(n)} ${'{:.1f}'.format(n)}", "ANN 003 3.0"),
        ("${box.items | map('string') | join('+')}", "1+2"),
        ("${range(n)}", [0, 1, 2]),
        ("${getenv('PIPECFG_TEST_ABSENT', 'd')}", "d"),
        ("${today}", date.today()),
        ("${context.rows.a}", [1, 2]),
        ("${context['rows'] | length}", 2),
        ("${context.rows[-1].a}", 2),
        ("${context.rows | map(attribute='a') | sum}", 3),
        ("context:name", "ann"),
        ("context:box.2024", "y"),
        ("context:rows.a", [1, 2]),
        ("context: is just a word here", "context: is just a word here"),
    ],
)
def test_values(project, template, value):
    assert project.result(config(template)) == value


@pytest.mark.parametrize(
    ("template", "says"),
    [
        ("${nmae}", "undefined name 'nmae'. Did you mean 'name'?"),
        ("${1 if flag else nmae}", "undefined name 'nmae'"),
        ("${box.itmes}", "Did you mean 'items'?"),
        ("${[box.itmes]}", "Did you mean 'items'?"),
        ("${context.rwos}", "Did you mean 'rows'?"),
        ("${context.rows.b}", "unknown column 'b'"),
        ("context:rwos", "Did you mean 'rows'?"),
        ("context:it", "job 'it' has not finished"),
        ("context:box.nope", "no key 'nope'"),
        ("${name | uper}", "Did you mean 'upper'?"),
        ("${name | int}", "invalid literal"),
        ("${n +}", "not a valid expression"),
        ("${n", "never closed"),
        ("${getenv('PIPECFG_TEST_ABSENT')}", "PIPECFG_TEST_ABSENT is not set"),
        ("${name.__class__}", "unsafe"),
        ("${getenv.__globals__}", "unsafe"),
        ("${'{0.__class__}'.format(n)}", "unsafe"),
        ("${box.items.append(3)}", "unsafe"),
    ],
)
def test_faults(project, template, says):
    ((line, message),) = project.faults(config(template))
    assert line == 12 and says in message


@pytest.mark.parametrize(
    "expression",
    [
        "9 ** (9 ** 9)",
        "(2 ** 9000) * (2 ** 9000)",
        "'x' * 10 ** 10",
        "range(10 ** 10)",
        "[[[0] * 1000] * 1000] * 1000",
        "'x'.ljust(10 ** 10)",
        "'%9999999999d' % 1",
        "'%*d' | format(10 ** 10, 1)",
        "'{:9999999999}'.format(1)",
        "'{:{}}'.format(1, 10 ** 10)",
        "('x' * 9999).replace('x', 'y' * 9999)",
        "('x' * 9999) | join('y' * 9999)",
        "range(99999) | select('in', range(99999) | list)",
        "range(99999) | map('string') | map('replace', '1', 'x' * 9999)",
        "1 | round(10 ** 9, 'ceil')",
        "(" * 500 + "1" + ")" * 500,
        "1 + " * 900 + "1",
    ],
    ids=lambda text: text[:40],
)
def test_an_expression_cannot_compute_without_end(project, expression):
    ((_, message),) = project.faults(config(f"${{{expression}}}"))
    assert any(word in message for word in ("limit", "too deeply", "widths"))


@pytest.mark.parametrize("doubling", ['"${{v{0}}}${{v{0}}}"', '["${{v{0}}}", "${{v{0}}}", "${{v{0}}}", "${{v{0}}}"]'])
def test_environment_values_cannot_grow_without_end(project, doubling):
    values = "".join(f"  v{n + 1}: {doubling.format(n)}\n" for n in range(38))
    faults = project.faults(f"environment:\n  v0: {'x' * 100}\n{values}pipeline: [now]")
    assert len(faults) == 1 and "limit" in faults[0][1]


def test_environment_values_cannot_need_one_another(project):
    faults = project.faults("environment:\n  a: ${b}\n  b: ${a}\npipeline: [now]")
    assert [message for _, message in faults] == ["these environment values need one another: a, b"]


def test_text_from_outside_is_never_a_template_or_a_reference(project):
    sly = ["${hidden}", "context:hidden"]
    config = "environment: {hidden: 1, a: ~}\npipeline:\n  - echo\n  - use: {value: ['${previous}', '${a}']}"

    def echo(input=None):
        return input

    assert project.result(config, echo, input=sly, environment={"a": sly}) == [sly, sly]


def test_the_environment_may_use_any_name(project):
    assert (
        project.result("environment: {range: a, self: b, today: c}\npipeline:\n- use: ${range}${self}${today}") == "abc"
    )


def test_a_key_may_hold_a_template(project):
    config = """
        environment: {c: n}
        pipeline:
          - use: {value: [{"${c}": 1}]}
          - derive: {"${c}_twice": n * 2}
    """
    assert project.json(config) == [{"n": 1, "n_twice": 2}]


def test_numpy_results_are_values_in_an_expression(project):
    def bounds(df):
        return {"top": df["n"].max(), "all": df["n"].unique()}

    config = """
        - rows: [{use: [{n: 1}, {n: 2}]}, {limit: 2}]
        - b: [{use: "context:rows"}, bounds]
        - c: [{use: "context:rows"}, {filter: "n < ${context.b.top} and n in ${context.b.all}"}]
    """
    assert project.result(config, bounds)["n"].tolist() == [1]


def test_a_fault_in_the_environment_shows_no_secret(project, monkeypatch):
    monkeypatch.setenv("KEY", "canary")
    ((_, message),) = project.faults("environment:\n  port: ${secret('KEY') | int}\npipeline: [now]")
    assert "'***'" in message
