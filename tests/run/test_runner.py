import subprocess
import sys
import traceback

import pandas as pd
import pytest

from pipecfg import ConfigError, PipelineContext, StepError


def test_a_failure_says_where_and_keeps_finished_jobs(project):
    def invert(x, by=1):
        return by / x

    pc = project.context("- good: [{use: 1}]\n- bad:\n  - use: 0\n  - invert: {by: 2}", invert)
    with pytest.raises(StepError) as caught:
        pc.execute()
    error = caught.value
    assert (error.job, error.step, error.line, error.input, error.arguments) == ("bad", "invert", 5, 0, {"by": 2})
    assert isinstance(error.__cause__, ZeroDivisionError) and dict(pc.store) == {"good": 1}


def test_a_forgotten_return_is_named(project):
    def tidy(input=None):
        pass

    assert "'tidy', returned nothing" in str(project.failure("- use: 1\n- tidy\n- sort: a", tidy))


def test_exit_in_a_step_is_a_failure(project):
    def leave():
        sys.exit(0)

    assert "SystemExit" in str(project.failure("- leave", leave))


def test_stop_ends_the_run_as_a_success(project):
    with project.context("- a: [{use: 1}, stop, fail]\n- b: [fail]") as pc:
        assert dict(pc.execute()) == {"a": 1}


def test_a_step_cannot_change_what_another_sees(project):
    kept = []

    def make():
        kept.append({"rows": pd.DataFrame({"n": [1], "tags": [["a"]]}), "list": [[1]]})
        return kept[0]

    def spoil(input=None, *, names):
        for parts in (input, kept[0]):
            parts["rows"].loc[0, "n"] = 0
            parts["rows"]["tags"][0].append("b")
            parts["list"][0].append(2)
        names.append("x")

    config = """
        environment: {names: [a]}
        pipeline:
          - made: [make]
          - spoilt: [{spoil: {input: "context:made", names: "${names}"}}]
    """
    with project.context(config, make, spoil) as pc:
        store = pc.execute()
    store["made"]["list"].clear()
    assert store["made"]["rows"].to_dict("list") == {"n": [1], "tags": [["a"]]} and store["made"]["list"] == [[1]]
    assert pc.environment["names"] == ["a"]
    with pytest.raises(TypeError):
        store["made"] = 1


def test_other_objects_pass_as_they_are(project):
    model = object()
    assert project.result("- make\n- use: ${previous}", _named("make", lambda: model)) is model


def _named(name, function):
    function.__name__ = name
    return function


def test_each_run_has_its_own_store():
    with PipelineContext({"pipeline": [{"use": "${previous}"}]}) as pc:
        first, second = pc.execute(1), pc.execute(2)
    assert (first["main"], second["main"], pc.store["main"]) == (1, 2, 2)


def test_chosen_jobs_bring_the_results_and_files_that_they_need(project):
    config = """
        - a: [{use: [{n: 1}]}]
        - unneeded: [{read: absent.csv}]
        - b: [{use: "context:a"}, {write: mid.csv}]
        - c: [{read: mid.csv}]
        - d: [fail]
    """
    with project.context(config) as pc:
        assert list(pc.execute(jobs=["c"])) == ["a", "b", "c"]
        with pytest.raises(ConfigError, match=r"no job 'cc'\. Did you mean 'c'"):
            pc.execute(jobs=["cc"])


def test_a_pipeline_without_tables_loads_no_table_library():
    script = """
import sys, pipecfg
pipecfg.PipelineContext({"pipeline": [{"use": "${1 + 1}"}, {"log": "x"}, "show"]}).execute()["main"]
assert not {"pandas", "polars", "pyarrow", "sqlglot", "pydantic"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_thousands_of_table_steps(project):
    steps = [{"use": {"value": [{"n": 0}]}}, *[{"derive": {"n": "n + 1"}}] * 1500]
    assert PipelineContext({"pipeline": steps}).execute()["main"]["n"].tolist() == [1500]


class Opaque(Exception):
    def __str__(self):
        return f"refused {self.key}"


@pytest.mark.parametrize("kind", ["plain", "quoted", "own message", "chained", "file"])
def test_a_secret_is_in_no_error_or_log(project, monkeypatch, caplog, kind):
    monkeypatch.setenv("KEY", "canary's/91827\\")

    def call(context: "StepContext", *, key):  # noqa: F821
        context.log.warning("using %s", key)
        opaque = Opaque()
        opaque.key = key
        if kind == "chained":
            raise ValueError("no") from opaque
        if kind == "file":
            open(key)  # noqa: SIM115
        raise {"plain": ValueError(key), "quoted": KeyError(key), "own message": opaque}[kind]

    error = project.failure("- call: {key: \"${secret('KEY')}\"}", call)
    told = "".join(traceback.format_exception(error)) + caplog.text + repr(error.arguments)
    assert "91827" not in told and "using ***" in told


@pytest.mark.parametrize("step", ["log: hello", "show: 5", "stop: done"])
def test_a_step_that_hands_on_may_open_a_job(project, step):
    assert project.result(f"- {step}", input="in") == "in"


def test_jobs_that_each_use_the_one_before_twice():
    jobs = [{"j0": [{"use": [{"n": 1}]}]}]
    jobs += [{f"j{n + 1}": [{"use": f"context:j{n}"}, {"filter": {"on_what": f"context:j{n}"}}]} for n in range(40)]
    assert len(PipelineContext({"pipeline": jobs}).execute()["j40"]) == 1


def test_hooks(project):
    seen = []

    class Hook:
        def before_step(self, event):
            seen.append(("before", event.job, event.step))

        def after_step(self, event):
            seen.append(("after", event.output))

        def on_error(self, event):
            seen.append(("error", event.step, event.error.line))

    pc = project.context("- use: 1\n- fail")
    pc.hook(Hook())
    with pytest.raises(StepError):
        pc.execute()
    assert seen == [("before", "main", "use"), ("after", 1), ("before", "main", "fail"), ("error", "fail", 3)]


def test_a_generator_is_never_read_twice(project):
    def rows():
        yield {"n": 1}

    config = "- a: [rows]\n- b: [rows, {sort: n}, {union: ['context:a', 'context:a']}]"
    assert project.result(config, rows)["n"].tolist() == [1, 1, 1]


def test_an_async_hook_is_awaited(project):
    class Seen(list):
        async def after_step(self, event):
            self.append(event.output)

    pc = project.context("- use: 1")
    pc.hook(seen := Seen())
    pc.execute()
    assert seen == [1]
