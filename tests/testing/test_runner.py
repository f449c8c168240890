from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import pytest
from click.testing import CliRunner

from pipecfg.cli import main
from pipecfg.testing.runner import differences, matches


def outcome(project, jobs, *tests, head=""):
    listed = [f"  - {each}\n" for each in (*jobs, *tests)]
    config = f"{head}pipeline:\n{''.join(listed[: len(jobs)])}tests:\n{''.join(listed[len(jobs) :])}"
    before = {*project.folder.rglob("*"), project.config}
    done = project.command("test", config)
    assert set(project.folder.rglob("*")) == before
    return done.exit_code, done.output


def passes(project, *arguments, **options):
    status, output = outcome(project, *arguments, **options)
    assert status == 0, output


def test_the_demo_passes():
    done = CliRunner().invoke(main, ["test", str(Path(__file__).parents[2] / "demo/pipeline.yaml")])
    assert (done.exit_code, done.stdout.splitlines()[-1]) == (0, "1 passed, 0 failed")


def test_a_read_gets_what_was_written_and_not_the_stale_file(project):
    project.write("mid/a.csv", "n\n0\n")
    project.write("mid/b.csv", "n\n7\n")
    jobs = ["a: [read: in.csv, write: mid/a.csv]", "one: [read: ./mid/a.csv]", "all: [read: 'mid/*.csv']"]
    passes(
        project,
        jobs,
        "{job: one, given: {in.csv: [{n: 1}]}, expect: [{n: 1}]}",
        "{job: one, given: {a: [{n: 2}]}, expect: [{n: 2}]}",
        "{job: one, given: {mid/a.csv: [{n: 3}]}, expect: [{n: 3}]}",
        "{given: {in.csv: [{n: 1}]}, expect: [{n: 1}, {n: 7}]}",
    )
    assert project.read("mid/a.csv") == "n\n0\n"


def test_databases(project):
    table = "database: 'sqlite:///x.db', table: t"
    job = "a: [use: [{n: 1}], write: {%s, mode: %s}, read: {%s}]"
    passes(project, [job % (table, "replace", table)], "{expect: [{n: 1}]}")
    status, output = outcome(project, [job % (table, "append", table)], "{expect: [{n: 1}]}")
    assert status == 1 and "give its table" in output
    hidden = "a: [read: {database: \"${secret('NOT_SET')}\", table: t}]"
    passes(project, [hidden], "{given: {t: [{n: 1}]}, expect: [{n: 1}]}")


def test_a_given_job_is_not_run_and_other_jobs_do_not_matter(project):
    jobs = ["a: [fail]", "b: [use: 'context:a', select: other]", "c: [use: 'context:a']"]
    passes(project, jobs, "{given: {a: [{n: '${x}'}]}, expect: [{n: '${x}'}]}", "{given: {a: 5}, expect: 5.0}")


def test_given_rows_are_typed_as_a_read_would_type_them(project):
    job = "a: [read: {path: a.csv, types: {id: text}, source: file}, derive: {at: hour(at)}]"
    passes(
        project, [job], "{given: {a.csv: [{id: 1, at: '2024-01-01 09:30'}]}, expect: [{id: '1', at: 9, file: a.csv}]}"
    )


def test_environment_input_and_a_path_that_only_the_run_knows(project):
    jobs, head = ["a: [read: '${previous}-${year}.csv']"], "environment: {year: 1}\n"
    passes(project, jobs, "{input: a, environment: {year: 2}, given: {a-2.csv: []}, expect: []}", head=head)
    project.write("a-1.csv", "n\n1\n")
    status, output = outcome(project, jobs, "{input: a, given: {a-2.csv: []}, expect: [{n: 1}]}", head=head)
    assert status == 2 and "Did you mean 'a-1.csv'" in output


def test_a_failed_step_fails_only_its_test(project):
    tests = ["{given: {a.csv: [{n: 1}, {n: 1}]}, expect: []}", "{given: {a.csv: []}, expect: []}"]
    status, output = outcome(project, ["a: [read: a.csv, check: {unique: n}]"], *tests)
    assert status == 1 and "step 'check'" in output and "1 passed, 1 failed" in output


@pytest.mark.parametrize(
    ("test", "message"),
    [
        ("{expcet: []}", "mean 'expect'"),
        ("{name: x}", "needs 'expect'"),
        ("{job: mian, expect: []}", "mean 'main'"),
        ("{given: {order.csv: []}, expect: []}", "mean 'orders.csv'"),
        ("{given: {orders.csv: 1}, expect: []}", "list of rows"),
        ("{given: {main: []}, expect: []}", "both given and tested"),
        ("{environment: {x: 1}, expect: []}", "no 'x'"),
        ("text", "a test is a mapping"),
    ],
)
def test_faults(project, test, message):
    project.write("orders.csv", "n\n1\n")
    config = f"pipeline: [read: orders.csv]\ntests:\n  - {test}"
    ((line, found),) = project.faults(config)
    assert line == 3 and message in found
    assert project.command("test", config).exit_code == 2


def test_a_run_with_other_settings_is_not_held_to_the_given_names(project):
    project.write("b.csv", "n\n1\n")
    config = "environment: {f: a.csv}\npipeline: [read: '${f}']\ntests: [{given: {a.csv: []}, expect: []}]"
    assert project.json(config, "--set", "f=b.csv") == [{"n": 1}]
    assert project.command("check", config, "--set", "f=b.csv").exit_code == 0


def test_a_declared_strategy_is_taken_to_have_effects(project):
    project.write(
        "steps.py",
        """
        from pipecfg.plugins import strategy
        @strategy()
        def send(input): raise SystemError("it was called")
        @strategy(effects=False)
        def double(input): return input * 2
        """,
    )
    config = "strategies: [steps.py]\npipeline: [{use: 2}, send, double]\ntests: [{expect: 4}]"
    assert project.command("test", config).exit_code == 0


def test_a_test_refuses_a_read_that_it_cannot_stand_in_for(project):
    steps = "use: [{id: 1}, {id: 2}], write: {path: out, partition_by: id}, read: out/id=1"
    done = project.command("test", f"pipeline: [main: [{steps}]]\ntests: [expect: []]")
    assert done.exit_code and "cannot tell what this would read" in done.output


def test_saved_text_is_loaded_as_a_file(project):
    steps = "use: hello, save: a.txt, load: a.txt, use: '${previous.size}'"
    assert project.command("test", f"pipeline: [{steps}]\ntests: [expect: 5]").exit_code == 0


def test_what_is_equal():
    moment = datetime(2024, 1, 31, 9, tzinfo=UTC)
    alike = [(1, 1.0), (0.3, 0.1 + 0.2), (0.1, Decimal("0.10")), ("2024-01-31", date(2024, 1, 31)), ([1], (1.0,))]
    assert all(matches(*pair) for pair in [*alike, ("2024-01-31 10:00+01:00", moment), ({1: None}, {"1": None})])
    unlike = [("1", 1), (1, True), (True, 1), (None, ""), (0, None), (10**12, 10**12 + 1), (0.3, 0.3001), ("x", moment)]
    assert [pair for pair in unlike if matches(*pair)] == []


def test_the_difference_lines_rows_up():
    rows = [{"n": n} for n in range(50)]
    assert differences(rows, rows[1:]) == ['missing row 1: {"n": 0}']
    assert differences(rows, rows[::-1])[-1].startswith("and more")
    assert differences([{"a": 1, "b": 1}], [{"a": 1, "c": 1}]) == ["missing column: b", "extra column: c"]


ROUTED = """\
resources:
  db: {type: database, url: "sqlite:///real.db", models: {items: {n: integer}}}
finally: [fail]
flow:
  paths:
    - {from: first, to: save, condition: {type: expression, when: previous.n > 0}}
    - {from: first, to: refuse}
    - {from: save, to: look}
    - {from: look, to: end_with_success}
    - {from: refuse, to: end_with_failure}
"""
ROUTED_JOBS = [
    "first: [{use: '${previous}'}]",
    "refuse: [{use: sorry}]",
    "save: [{insert: {database: 'resource:db', model: items}}]",
    "look: [{read: {database: 'resource:db', query: 'select id, n from items'}}]",
]


def test_a_flow_is_followed_up_to_the_job_on_an_empty_database(project):
    tests = [
        "{job: save, input: {n: 3}, expect: {n: 3, id: 1}}",
        "{job: look, given: {first: {n: 4}}, expect: [{id: 1, n: 4}]}",
        "{job: refuse, input: {n: 0}, expect: sorry}",
    ]
    passes(project, ROUTED_JOBS, *tests, head=ROUTED)
    status, output = outcome(project, ROUTED_JOBS, "{job: save, input: {n: 0}, expect: 1}", head=ROUTED)
    assert status == 1 and "stopped before job 'save'" in output


def test_a_nested_pipeline_has_the_same_stand_ins(project):
    steps = "[{read: in.csv}, {insert: {database: 'resource:db', model: items}}, {write: out.csv}]"
    project.write("sub/child.yaml", f"{ROUTED.partition('finally')[0]}pipeline: {steps}")
    test = "{given: {sub/in.csv: [{n: 2}]}, expect: [{n: 2, id: 1}]}"
    passes(project, ["outer: [{run_pipeline: sub/child.yaml}]"], test)


@pytest.mark.parametrize("options", ["", ", source: file", ", types: {id: text}"])
def test_given_money_counts_by_its_value_as_in_a_file(project, options):
    job = "a: [read: {path: in.csv%s}, aggregate: {by: code, paid: sum(paid), rate: max(rate + 0), last: last(paid)}]"
    rows = "[{id: 1, code: '007', paid: '£1,000.50', rate: 5%}, {id: 2, code: '007', paid: '(£100.00)', rate: 12%}]"
    expect = "[{code: '007', paid: 900.5, rate: 0.12, last: '(£100.00)'}]"
    passes(project, [job % options], f"{{given: {{in.csv: {rows}}}, expect: {expect}}}")
