import pytest

JOBS = """
pipeline:
  - start: [{use: "${previous}"}]
  - yes: [{use: "${['yes', previous]}"}]
  - no: [{use: "no"}]
flow:
  start_at: start
  paths:
    - {from: start, to: yes, condition: %s}
    - {from: start, to: no}
    - {from: yes, to: end_with_success}
    - {from: no, to: end_with_success}
"""


@pytest.mark.parametrize(
    ("condition", "input", "taken"),
    [
        ("{type: always}", 1, True),
        ("on_success", 1, True),
        ("{type: on_failure}", {"success": False}, False),
        ("{type: output_equals, field: a.b, value: 2}", {"a": {"b": 2}}, True),
        ("{type: output_equals, field: a, value: true}", {"a": 1}, False),
        ("{type: output_equals, field: a, value: ~}", {}, False),
        ("{type: output_equals, value: x}", "x", True),
        ("{type: expression, when: previous > 1}", 2, True),
        ("{type: expression, when: '${context.start > 1}'}", 1, False),
    ],
)
def test_the_first_matching_path_wins(project, condition, input, taken):
    assert project.result(JOBS % condition, input=input) == (["yes", input] if taken else "no")


def flow(jobs, *paths):
    return f"pipeline:\n{jobs}\nflow:\n  paths:\n" + "".join(f"  - {{{path}}}\n" for path in paths)


def test_a_lazy_failure_takes_the_failure_path(project):
    config = flow(
        "- load: [{use: [{n: -1}]}, {check: n > 0}]\n- tell: [{use: '${previous.success}'}]",
        "from: load, to: end_with_success",
        "from: load, to: tell, condition: {type: on_failure}",
        "from: tell, to: end_with_success",
    )
    assert dict(project.context(config).execute()) == {"tell": False}


def test_a_job_that_runs_again_replaces_its_result(project):
    config = flow(
        "- count: [{use: '${context.count | default(0) + 1}'}]",
        "from: count, to: count, condition: {type: expression, when: previous < 3}",
        "from: count, to: end_with_success",
    )
    assert project.json(config) == 3


@pytest.mark.parametrize(
    ("paths", "line", "says"),
    [
        (["from: a, to: end_with_failure"], 5, "ends with failure: no tea"),
        (["from: a, to: end_with_success, condition: {type: expression, when: no}"], 3, "no path from 'a' matches"),
        (["from: a, to: a", "from: a, to: end_with_success"], 5, "100 times, which is flow.max_visits"),
    ],
)
def test_failures(project, paths, line, says):
    error = project.failure(flow("- a: [{use: {value: {error: no tea}}}]", *paths))
    assert error.line == line and says in str(error)


@pytest.mark.parametrize(
    ("paths", "line", "says"),
    [
        (["from: first, to: secnod", "from: second, to: end_with_success"], 6, "mean 'second'"),
        (["from: first, to: end_with_success"], 3, "no path from 'first' leads to job 'second'"),
        (["from: first, to: second"], 3, "no path leads on from job 'second'"),
        (["from: first, to: second, condition: {type: alwys}"], 6, "mean 'always'"),
        (["from: first, to: second, condition: {type: output_equals, feild: a, value: 1}"], 6, "mean 'field'"),
        (
            [
                "from: first, to: second, condition: {type: expression, when: previus}",
                "from: second, to: end_with_success",
            ],
            6,
            "mean 'previous'",
        ),
    ],
)
def test_faults(project, paths, line, says):
    ((found, message),) = project.faults(flow("- first: [now]\n- second: [now]", *paths))
    assert found == line and says in message


def test_columns_follow_the_flow(project):
    config = flow(
        "- b: [{sort: amont}]\n- a: [{use: [{amount: 1}]}]", "from: a, to: b", "from: b, to: end_with_success"
    ).replace("flow:\n", "flow:\n  start_at: a\n")
    assert "mean 'amount'" in project.faults(config)[0][1]


def test_a_chosen_job_gets_the_result_of_the_one_that_it_follows(project):
    jobs = "- a: [{use: 1}]\n- b: [{use: '${previous + 1}'}]\n- c: [fail]"
    assert (
        project.json(flow(jobs, "from: a, to: b", "from: b, to: c", "from: c, to: end_with_success"), "--job", "b") == 2
    )
