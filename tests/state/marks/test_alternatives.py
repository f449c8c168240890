"""Targets that stand in for one another from run to run."""

import pytest

from pipecfg import StepError
from tests.state.marks.test_incremental import ids
from tests.state.marks.test_targets import READ, append, arrive, lines, steps

SEPARATE = READ.replace("incremental: at", "incremental: {column: at, new_source: separate}")


@pytest.mark.parametrize("given", ["'${place}'", "'to ${place}/'", "resource:store"])
def test_a_trial_of_a_function_takes_no_rows_from_the_real_run(project, monkeypatch, given):
    got = []

    def save(rows, where, key):
        got.append(rows["id"].tolist())

    config = f"""
        environment: {{place: real}}
        resources: {{store: {{type: database, url: "sqlite:///${{place}}.db"}}}}
        pipeline: [main: [{SEPARATE}, save: {{where: {given}, key: "${{secret('KEY')}} ${{run.id}}"}}]]
    """
    for number, place in enumerate(["real", "trial", "real", "real"], start=1):
        arrive(project, number)
        monkeypatch.setenv("KEY", f"renewed-key-{number}")
        project.result(config, save, environment={"place": place})
    assert got == [[1], [1, 2], [2, 3], [4]]


def test_a_function_whose_arguments_change_gets_no_row_twice(project):
    got = []

    def send(rows, subject):
        got.append(rows["id"].tolist())

    def day(number, read=READ, **environment):
        arrive(project, number)
        pipeline = steps(read, "send: {subject: '${day} ${tag}'}")
        config = f"environment: {{day: 2024-01-01, tag: a}}\npipeline:\n{pipeline}"
        project.result(config, send, environment=environment)

    day(1)
    day(2, day="2024-01-02")
    with pytest.raises(StepError, match=r"send has had rows .* with other arguments.*new_source: continue"):
        day(3, tag="b")
    for number, tag in enumerate("bca", start=4):
        day(number, SEPARATE.replace("separate", "continue"), tag=tag)
    assert got == [[1], [2], [3, 4], [5], [6]]


EVEN, ODD = ", when: day % 2 == 0", ", when: day % 2 == 1"
REPLACE = append("t", EVEN).replace("append", "replace")
BRANCHES = """flow:
  paths:
    - {from: new, to: a, condition: {type: expression, when: "${day % 2 == 0}"}}
    - {from: new, to: b}
    - {from: a, to: end_with_success}
    - {from: b, to: end_with_success}
"""
ALTERNATIVES = {
    "one job": steps(READ, append("t", EVEN), append("t", ODD)),
    "other columns": steps(READ, job="new")
    + steps("use: context:new", "derive: {by: 0}", append("t", EVEN), job="a")
    + steps("use: context:new", "derive: {by: 1}", append("t", ODD), job="b"),
    "two reads": "".join(
        f"{steps(READ, append('t'), job=job)}  {when[2:]}\n" for job, when in zip("ab", (EVEN, ODD), strict=True)
    ),
    "unrelated conditions": steps(READ, append("t", EVEN), append("t", ", when: 'day in [1, 3]'")),
    "a file": steps(READ, *(f"{{write: {{path: t.csv, mode: append}}{when}}}" for when in (EVEN, ODD))),
    "a flow": steps(READ, job="new") + steps(append("t"), job="a") + steps(append("t"), job="b") + BRANCHES,
}


def days(project, pipeline, count=4):
    for day in range(1, count + 1):
        arrive(project, day)
        project.result(f"environment: {{day: {day}}}\npipeline:\n{pipeline}")


@pytest.mark.parametrize("name", ALTERNATIVES)
def test_writes_under_opposite_conditions_do_not_repeat_each_other(project, name):
    days(project, ALTERNATIVES[name])
    assert ([int(line[0]) for line in lines(project, "t.csv")] if name == "a file" else ids(project)) == [1, 2, 3, 4]


def test_an_append_goes_on_after_a_replace_in_its_stead(project):
    days(project, steps(READ, REPLACE, append("t", ODD)), 3)
    assert ids(project) == [1, 2, 3]


def test_writes_of_other_rows_each_catch_up(project):
    jobs = steps(READ, job="new") + steps("use: context:new", "filter: id < 3", append("t", EVEN), job="a")
    days(project, jobs + steps("use: context:new", "filter: id > 2", append("t", ODD), job="b"), 5)
    assert sorted(ids(project)) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("reads", [1, 2])
def test_other_values_under_conditions_that_can_both_hold_each_catch_up(project, reads):
    first = READ if reads == 2 else "use: context:new"
    jobs = steps(READ, job="new") * (reads == 1)
    jobs += steps(first, "derive: {id: -id}", append("t", ", when: day != 3"), job="debits")
    days(project, jobs + steps(first, append("t", ", when: day != 2"), job="credits"))
    assert sorted(ids(project)) == [-4, -3, -2, -1, 1, 2, 3, 4]
