import pytest

ENVIRONMENT = "environment: {mode: dev, publish: no, none: ~, zero: 0, items: [1]}\npipeline:\n"


@pytest.mark.parametrize(
    ("condition", "runs"),
    [
        *((each, True) for each in ("mode == 'dev'", "${previous > 0}", "yes", "true", "items", "context:items")),
        *((each, False) for each in ("mode == 'prod'", "publish", "${publish}", "no", "false", "none", "zero")),
    ],
)
def test_when(project, condition, runs):
    assert project.result(f"{ENVIRONMENT}- use: 1\n- use: 2\n  when: {condition}") == (2 if runs else 1)


@pytest.mark.parametrize(
    ("condition", "says"),
    [("mode", "counts only as yes"), ("${mode} == 'dev'", "one expression"), ("mdoe == 'dev'", "mean 'mode'")],
)
def test_a_condition_that_would_be_misread_is_a_fault(project, condition, says):
    ((line, message),) = project.faults(f"{ENVIRONMENT}- use: 2\n  when: {condition}")
    assert line == 4 and says in message


@pytest.mark.parametrize("condition", ["publish", "previous | length > 5"])
@pytest.mark.parametrize("step", ["read: absent.csv", "log: ${secret('PIPECFG_TEST_ABSENT')}", "sort: discount"])
def test_a_skipped_step_needs_nothing(project, step, condition):
    project.write("in.csv", "n\n1\n")
    assert project.json(f"{ENVIRONMENT}- read: in.csv\n- {step}\n  when: {condition}\n- select: n") == [{"n": 1}]


def test_a_skipped_step_is_still_checked_for_names(project):
    faults = project.faults(f"{ENVIRONMENT}- fliter: uper(x) = ${{mdoe}}\n  when: publish")
    assert len(faults) == 3


def test_a_skipped_job_stores_its_input_and_store_keeps_a_steps_output(project):
    config = "- a: [fail]\n  when: no\n- b:\n  - {use: 1, store: first}\n  - use: ${context.first + context.a}"
    assert dict(project.context(config).execute(5)) == {"a": 5, "first": 1, "b": 6}
