"""Jobs side by side, and `keep_going`. Barriers and events show what overlaps, so no test depends on timing."""

import json
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from pipecfg import PipelineContext, StepContext, StepError
from pipecfg.plugins import strategy
from pipecfg.protocols import StrategyContext
from pipecfg.state.history.runs import History

PATIENCE = 30  # seconds, which only a failing test takes


def meeting(parties):
    barrier = threading.Barrier(parties, timeout=PATIENCE)

    def meet(input=None):
        barrier.wait()
        return input

    return meet


def signals():
    """Return two steps: `wait: NAME` ends once `tell: NAME` has run."""
    events = {name: threading.Event() for name in "xyz"}

    def wait(input=None, *, name):
        assert events[name].wait(PATIENCE)
        return input

    def tell(input=None, *, name):
        events[name].set()
        return input

    return wait, tell


def failure_of(pc, **selection):
    with pytest.raises(StepError) as caught:
        pc.execute(**selection)
    return caught.value


def statuses(error):
    return {job: outcome.status for job, outcome in error.outcomes.items()}


def column(project, query, file="wh.db"):
    with closing(sqlite3.connect(project.folder / file)) as database:
        return [value for (value,) in database.execute(query)]


class TestOverlap:
    def test_the_store_has_the_order_of_the_jobs(self, project):
        config = "- a: [wait: x, {use: 1, store: s}]\n- b: [{use: 2, store: s}, tell: x]\n- c: [use: context:s]"
        store = project.context(config, *signals(), parallel=2).execute()
        assert list(store.items()) == [("s", 2), ("a", 1), ("b", 2), ("c", 2)]

    def test_users_of_one_lazy_table_overlap(self, project):
        project.write("in.csv", "n\n1\n")
        config = "- rows: [read: in.csv, check: n > 0]\n- a: [use: context:rows, meet]\n- b: [use: context:rows, meet]"
        assert list(project.result(config, meeting(2), parallel=2)["n"]) == [1]

    def test_a_name_that_each_job_stores_for_itself_keeps_none_waiting(self, project):
        config = "".join(f"- j{n}: [{{use: {n}, store: raw}}, meet, use: context:raw]\n" for n in (1, 2))
        assert dict(project.context(config, meeting(2), parallel=2).execute()) == {"raw": 2, "j1": 1, "j2": 2}

    def test_rejects_of_one_name_add_up_in_order(self, project):
        checked = "use: [{{n: 1}}, {{n: {}}}], {{check: n > 0, rejects: bad}}".format
        config = f"- a: [wait: x, {checked(-1)}]\n- b: [{checked(-2)}, tell: x]\n- c: [use: context:bad]"
        store = project.context(config, *signals(), parallel=2).execute()
        assert list(store["c"]["n"]) == list(store["bad"]["n"]) == [-1, -2]

    @pytest.mark.parametrize("target", ["path: out.csv", "database: 'sqlite:///wh.db', table: t"])
    def test_sources_overlap_and_their_rows_are_appended_in_order(self, project, target):
        write = f"write: {{{target}, mode: append}}"
        config = f"- a: [wait: x, use: [n: 1], {write}]\n- b: [wait: y, tell: x, use: [n: 2], {write}]\n"
        project.result(f"{config}- c: [tell: y, use: [n: 3], {write}]", *signals(), parallel=3)
        assert list(project.result(f"- j: [read: {{{target}}}]")["n"]) == [1, 2, 3]

    def test_a_job_does_not_replace_what_an_earlier_one_has_yet_to_read(self, project):
        project.write("t.csv", "n\n1\n")
        config = "- a: [wait: x, read: t.csv]\n- b: [use: [n: 2], write: t.csv]\n- c: [tell: x]"
        assert list(project.context(config, *signals(), parallel=2).execute()["a"]["n"]) == [1]

    @pytest.mark.parametrize("options", [{"parallel": 3}, {"keep_going": True}])
    @pytest.mark.parametrize("target", ["{}.csv", "{{database: 'sqlite:///wh.db', table: {}}}"])
    def test_jobs_that_share_a_lazy_table_are_one_plan(self, project, options, target):
        project.write("in.csv", "n\n1\n2\n")
        users = "".join(f"- {name}: [use: context:rows, write: {target.format(name)}]\n" for name in "abc")
        pc, plans = project.context(f"- rows: [read: in.csv, filter: n > 1]\n{users}", **options), []
        pc.hook(SimpleNamespace(after_plan=plans.append))
        pc.execute()
        assert len(plans) == 1

    def test_a_function_that_looks_into_the_store_sees_the_earlier_jobs(self, project):
        def names(context):
            return list(context.store)

        def look(context: StepContext):
            return names(context)

        config = "- a: [wait: x]\n- b: [look]\n- c: [tell: x]"
        assert project.context(config, look, *signals(), parallel=2).execute()["b"] == ["a"]

    def test_functions_share_a_provided_resource(self, project):
        meet, opened = meeting(2), []

        def use_it(context: StepContext):
            context.log.info("here")
            meet()
            return context.resources["client"]

        pc = project.context("- a: [use_it]\n- b: [use_it]", use_it, parallel=2)
        pc.provide("client", lambda: opened.append(1) or "open")
        assert list(pc.execute().values()) == ["open", "open"] and opened == [1]

    @pytest.mark.parametrize(
        ("first", "second"),
        [
            ("export: {to: t.csv}", "read: t.csv"),
            ("export: {to: t.csv}", "parse: {path: t.csv}"),
            ("{export: {to: '${item}.csv'}, foreach: [t, u]}", "read: t.csv"),
            ("download", "read: t.csv"),
            ("use: [n: 2], write: t.csv", "parse: {path: t.csv}"),
            ("save: {db: resource:wh}", "read: {database: resource:wh, table: m}"),
            ("remember", "recall"),
        ],
    )
    def test_a_step_waits_for_a_function_that_names_its_place(self, project, first, second):
        def export(*, to: Path):
            to.write_text("n\n2\n")

        def parse(*, path: Path):
            return [{"n": int(path.read_text().split()[1])}]

        def download(context: StepContext):
            (context.folder / "t.csv").write_text("n\n2\n")

        def save(*, db):
            db.insert("m", {"n": 2})

        def remember(context: StepContext):
            context.resources["notes"].set("n", 2)

        def recall(context: StepContext):
            return [{"n": context.resources["notes"].get("n", 1)}]

        project.write("t.csv", "n\n1\n")
        config = f"""
            resources:
              notes: {{type: properties}}
              wh: {{type: database, url: "sqlite:///wh.db", models: {{m: {{n: integer}}}}}}
            pipeline: [a: [wait: x, {first}], b: [{second}, select: [n]], c: [tell: x]]
        """
        functions = export, parse, download, save, remember, recall, *signals()
        assert list(project.context(config, *functions, parallel=3).execute()["b"]["n"]) == [2]

    def test_functions_that_only_mention_one_file_overlap(self, project):
        meet = meeting(2)

        def fetch(*, url):
            return [{"n": meet(1), "url": url, "settings": "settings.json"}]

        job = "[fetch: '${{api}}/orders', write: {}.csv]".format
        config = f"environment: {{api: 'http://localhost'}}\npipeline: [a: {job('a')}, b: {job('b')}]"
        assert list(project.result(config, fetch, parallel=2)["n"]) == [1]

    def test_a_name_that_a_failed_job_has_not_stored_keeps_its_value(self, project):
        config = "- a: [{use: 1, store: s}]\n- {b: [fail: down, {use: 2, store: s}], on_failure: skip}\n"
        assert project.result(f"{config}- c: [use: context:s]", parallel=2) == 1

    def test_functions_that_take_one_lazy_table_have_it_computed_once(self, project):
        def count(input):
            return len(input)

        project.write("in.csv", "n\n1\n2\n")
        users = "".join(f"- {name}: [meet, count: {{input: context:rows}}]\n" for name in "abc")
        pc, plans = (
            project.context(f"- rows: [read: in.csv, filter: n > 1]\n{users}", meeting(3), count, parallel=3),
            [],
        )
        pc.hook(SimpleNamespace(after_plan=plans.append))
        assert pc.execute()["c"] == 1 and len(plans) == 1

    def test_stop_ends_the_run_after_the_jobs_before_it(self, project):
        config = (
            "- a: [wait: x, use: [n: 1], write: a.csv]\n- b: [tell: x, use: 7, stop]\n- c: [use: [n: 1], write: c.csv]"
        )
        pc = project.context(config, *signals(), parallel=3)
        assert list(pc.execute()) == ["a", "b"] and pc.last_result == 7
        assert (project.folder / "a.csv").exists() and not (project.folder / "c.csv").exists()

    def test_a_flow_stays_in_order(self, project):
        threads = []

        def note(input=None):
            threads.append(threading.current_thread())

        flow = "flow:\n  paths:\n    - {from: a, to: b}\n    - {from: b, to: end_with_success}"
        project.result(f"execution: {{parallel: 2}}\npipeline: [a: [note], b: [note]]\n{flow}", note)
        assert threads == [threading.current_thread()] * 2

    def test_a_hooks_error_ends_the_run(self, project):
        write = "use: [n: 1], write: {path: t.csv, mode: append}"
        pc = project.context(f"- a: [{write}]\n- b: [{write}]", parallel=2)
        pc.hook(SimpleNamespace(after_step=lambda event: 1 / (event.job != "a")))
        with pytest.raises(ZeroDivisionError):
            pc.execute()

    @pytest.mark.parametrize("setting", ["parallel: 0", "parallel: 1001", "parallel: many", "keep_going: 3"])
    def test_a_bad_setting_is_a_fault(self, project, setting):
        assert [line for line, _ in project.faults(f"execution: {{{setting}}}\npipeline: [use: 1]")] == [1]


def test_cached_jobs_are_reused_side_by_side(project):
    project.write("in.csv", "n\n1\n2\n")
    project.write("steps.py", "def double(input):\n    return input * 2")
    config = """
        strategies: [steps.py]
        pipeline:
          - rows: [read: in.csv]
          - {a: [use: context:rows, double], cache: true}
          - {b: [use: context:rows, derive: {n: n + 1}], cache: true}
          - all: [union: [context:a, context:b]]
    """
    runs = [project.command("run", config, "--format", "csv", *more) for more in ([], ["--parallel", "3", "--cache"])]
    assert runs[0].stdout.split() == runs[1].stdout.split() == ["n", "2", "4", "2", "3"]
    assert runs[1].stderr.count("is reused from the cache") >= 2


def test_a_failure_is_not_cached_in_a_job_that_waits_for_its_turn(project):
    project.write("steps.py", "def flaky(input):\n    raise OSError('down')")
    write = "write: {path: t.csv, mode: append}"
    config = f"""
        strategies: [steps.py]
        pipeline:
          - a: [use: [n: 1], {write}]
          - b: [{{use: [n: 2], cache: true}}, {write}]
          - {{c: [use: 1, {{flaky: , on_failure: skip}}], cache: true}}
    """
    assert "c is not cached: a step in it failed" in project.command("run", config, "--keep-going").stderr


@pytest.mark.spark
@pytest.mark.slow
def test_jobs_share_sparks_session(project, spark):
    project.write("in.csv", "n\n1\n2\n")
    config = """
        - rows: [read: in.csv]
        - bad: [use: context:rows, check: n > 1, write: bad.csv]
        - good: [use: context:rows, write: good.csv]
        - apart: [read: in.csv, aggregate: {n: sum(n)}]
    """
    pc = project.context(config, engine="spark", parallel=3, keep_going=True)
    assert [failure.job for failure in failure_of(pc).failures] == ["bad"]
    assert project.read("good.csv") == "n\n1\n2\n" and list(pc.store["apart"]["n"]) == [3]


class TestOneLimit:
    @pytest.mark.parametrize("limit", [1, 3])
    def test_jobs_loops_nested_configs_and_a_strategys_items_share_it(self, project, limit):
        running, most, is_full = set(), [0], threading.Event()
        first = threading.Barrier(limit, is_full.set, PATIENCE)

        def work(input=None):
            running.add(token := object())
            most[0] = max(most[0], len(running))
            if not is_full.is_set():
                first.wait()
            time.sleep(0.005)
            running.discard(token)

        @strategy(effects=False)
        def tables(context: StrategyContext):
            return context.map(lambda _, n: work() or n, range(3))

        project.write("child.yaml", "pipeline: [a: [{work: , foreach: [1, 2, 3], parallel: 3}], b: [tables]]")
        job = "[{run_pipeline: child.yaml, foreach: [1, 2], parallel: 2}]"
        assert project.result(f"- one: {job}\n- two: {job}", work, tables, parallel=limit) == [[0, 1, 2]] * 2
        assert most == [limit]

    def test_a_nested_configs_jobs_overlap_too(self, project):
        project.write("child.yaml", "pipeline: [a: [meet], b: [meet, use: 2]]")
        assert project.result("- run_pipeline: child.yaml", meeting(2), parallel=2) == 2


class TestFailures:
    def test_no_further_job_starts_but_those_under_way_finish(self, project):
        wait, tell = signals()
        config = "- a: [wait: y, fail: down]\n- b: [tell: y, wait: x, use: [n: 1], write: b.csv]\n- c: [use: 1]"
        pc = project.context(config, wait, tell, parallel=2)
        pc.hook(SimpleNamespace(after_failed_job=lambda event: tell(name="x")))
        assert statuses(failure_of(pc)) == {"a": "failed", "b": "succeeded", "c": "not run"}
        assert project.read("b.csv") == "n\n1\n"

    @pytest.mark.parametrize("parallel", [1, 3])
    @pytest.mark.parametrize("bad", ["check: n = 'x'", "cast: {n: integer}"])
    def test_a_late_failure_is_its_own_jobs(self, project, parallel, bad):
        project.write("in.csv", "n\nx\ny\n")
        config = f"""
            - rows: [read: in.csv, derive: {{m: 1}}]
            - bad: [use: context:rows, {bad}]
            - after_bad: [{{use: context:bad, on_failure: skip}}, write: a.csv]
            - good: [use: context:rows, write: b.csv]
        """
        pc = project.context(config, parallel=parallel, keep_going=True, history=True)
        error = failure_of(pc)
        expected = {"rows": "succeeded", "bad": "failed", "after_bad": "not run", "good": "succeeded"}
        assert [failure.job for failure in error.failures] == ["bad"] and statuses(error) == expected
        assert {job["name"]: job["status"] for job in History(project.folder).run(pc.run_id)["jobs"]} == expected
        assert list(pc.store) == ["rows", "good"]
        assert project.read("b.csv") == "n,m\nx,1\ny,1\n" and not (project.folder / "a.csv").exists()

    def test_a_job_succeeds_though_its_only_user_fails_to_write(self, project):
        project.write("in.csv", "n\n1\n")
        config = "- rows: [read: in.csv]\n- bad: [use: context:rows, write: in.csv/x.csv]"
        assert statuses(project.failure(config, keep_going=True)) == {"rows": "succeeded", "bad": "failed"}

    def test_every_failure_is_told(self, project):
        config = """
            execution: {keep_going: true, parallel: 2, timeout: 600}
            pipeline: [a: [fail: first], b: [fail: second], c: [use: context:b], d: [use: 1]]
            finally: [log: "told ${run.error} and ${run.status}"]
        """
        done = project.command("run", config)
        lines = done.stderr.splitlines()
        assert done.exit_code == 1
        assert lines[-4:] == ["succeeded  d", "failed     a: first", "failed     b: second", "not run    c: needs 'b'"]
        assert any("told" in line and "first" in line and "second" in line for line in lines)
        record = History(project.folder).run(1)
        assert "first" in record["error"] and "second" in record["error"] and len(record["errors"]) == 2
        records = map(json.loads, project.command("run", config, "--log-format", "json").stderr.splitlines())
        found = {record["job"]: record["status"] for record in records if "status" in record}
        assert found == {"a": "failed", "b": "failed", "c": "not run", "d": "succeeded"}
        pc = project.context(config)
        assert len(failure_of(pc).failures) == 2 and dict(pc.store) == {"d": 1}

    def test_a_missing_file_fails_only_its_job(self, project):
        project.write("child.yaml", "pipeline: [a: [read: late.csv], b: [use: [n: 1], write: b.csv]]")
        config = (
            "- a: [read: late.csv]\n- c: [use: context:a, write: c.csv]\n- d: [run_pipeline: child.yaml]\n- e: [use: 1]"
        )
        pc = project.context(config, keep_going=True, history=True)
        assert statuses(failure_of(pc)) == {"a": "failed", "c": "not run", "d": "failed", "e": "succeeded"}
        assert project.read("b.csv") == "n\n1\n" and len(project.faults(config, keep_going=True)) == 2
        project.write("late.csv", "n\n2\n")
        pc.execute(resume=True)
        assert project.read("c.csv") == "n\n2\n"

    def test_finally_sees_a_result_that_no_job_needs_any_more(self, project):
        config = 'pipeline: [a: [use: 7], b: [use: context:a], c: [use: 1]]\nfinally: [log: "a gave ${context.a}"]'
        assert "a gave 7" in project.command("run", config, "--parallel", "2").stderr

    def test_a_failed_append_lets_the_others_append(self, project):
        write = "write: {path: t.csv, mode: append}"
        project.failure(f"- a: [use: [n: 1], check: n > 1, {write}]\n- b: [use: [n: 2], {write}]", keep_going=True)
        assert project.read("t.csv") == "n\n2\n"

    def test_what_a_failed_job_has_yet_to_read_is_not_replaced(self, project):
        project.write("t.csv", "n\n1\n")
        config = "- archive: [read: t.csv, fail: down, write: old.csv]\n- renew: [use: [n: 2], write: t.csv]"
        assert statuses(project.failure(config, keep_going=True))["renew"] == "not run"
        assert project.read("t.csv") == "n\n1\n"

    def test_resume_does_just_what_failed_or_was_not_run(self, project):
        calls, down = [], {"b"}

        def work(input=None, *, name):
            calls.append(name)
            assert name not in down
            return 1

        config = "- a: [work: a]\n- b: [use: context:a, work: b]\n- c: [use: context:b, work: c]\n- d: [work: d]"
        pc = project.context(config, work, parallel=2, keep_going=True, history=True)
        failure_of(pc)
        down.clear()
        calls.clear()
        pc.execute(resume=True)
        assert calls == ["b", "c"]

    def test_max_retries_repeats_no_write(self, project):
        def flaky(input=None, attempts=iter([0, 1])):  # noqa: B008
            return 1 / next(attempts)

        jobs = "[a: [flaky], b: [use: [n: 1], write: {path: t.csv, mode: append}]]"
        pc = project.context(f"execution: {{max_retries: 1, keep_going: true, parallel: 2}}\npipeline: {jobs}", flaky)
        assert list(pc.execute()) == ["a", "b"] and project.read("t.csv") == "n\n1\n"

    def test_a_retried_job_replaces_its_file_again_whatever_others_append(self, project):
        wait, tell = signals()

        def attempt(context: StepContext):
            return [{"n": context.attempt}]

        config = """
            - a: [attempt, write: a.csv, tell: x, wait: y, check: n = 2]
              retry: {backoff: none}
            - b: [wait: x, use: [n: 1], write: {path: b.csv, mode: append}, tell: y]
        """
        project.result(config, attempt, wait, tell, parallel=2, history=True)
        assert project.read("a.csv") == "n\n2\n"

    @pytest.mark.parametrize("options", [{}, {"parallel": 2}])
    def test_a_sleeping_step_times_out_as_it_does_alone(self, project, options):
        release = threading.Event()

        def sleeps():
            release.wait()

        config = "- a: [{sleeps: , timeout: 0.05, on_failure: continue}]\n- b: [use: context:a]"
        assert project.result(config, sleeps, **options) == {"success": False, "error": "timed out after 0.05 s"}
        release.set()

    def test_a_runs_timeout_keeps_the_failures_before_it(self, project):
        def spins():
            while True:
                time.sleep(0.01)

        config = "execution: {parallel: 2, keep_going: true, timeout: 0.5}\npipeline: [a: [fail: down], b: [spins]]"
        error = project.failure(config, spins)
        assert [failure.reason for failure in error.failures] == ["timed out after 0.5 s", "down"]
        assert statuses(error) == {"a": "failed", "b": "unfinished"}


@pytest.mark.parametrize(
    ("selection", "ran"), [("--job b+", "abcde"), ("--only b+", "bce"), ("--job [cf]+", "abcdef"), ("--job f+", "f")]
)
def test_a_plus_adds_the_jobs_downstream(project, selection, ran):
    needs = {"a": "", "b": "a", "c": "b", "d": "", "e": "c, d", "f": ""}
    config = "".join(f"- {job}: [use: [n: 1], write: {job}.csv]\n  needs: [{of}]\n" for job, of in needs.items())
    assert project.command("run", config, *selection.split()).exit_code == 0
    assert "".join(sorted(path.stem for path in project.folder.glob("*.csv"))) == ran


def test_each_line_names_its_job_and_the_output_is_as_in_order(project):
    code = """
        import logging
        def talk():
            print("one", end="")
            print(" two")
            logging.getLogger("library").warning("careful")
            return [{"n": 1}]
    """
    project.write("steps.py", code)
    config = "strategies: [steps.py]\npipeline: [a: [talk, write: a.csv], b: [talk, write: b.csv], c: [use: 3]]"
    done = project.command("run", config, "--parallel", "3")
    expected = {f"{job}: {text}" for job in "ab" for text in ("one two", "warning: careful")}
    assert expected < set(done.stderr.splitlines()) and done.stderr.endswith("succeeded  a, b, c\n")
    assert done.stdout == project.command("run", config).stdout


def test_the_terminal_shows_the_running_jobs(project):
    from pipecfg.cli.progress import ProgressReporter

    shown, progress = [], ProgressReporter(str, verbose=False)
    progress._spinner = SimpleNamespace(update=lambda text: shown.append(text.plain), console=Mock())
    pc = project.context("- a: [meet]\n- b: [meet]", meeting(2), parallel=2)
    pc.hook(progress)
    pc.execute()
    assert "a: meet\n  b: meet" in shown and shown[-1] == ""


@pytest.mark.slow
@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_stops_every_job_and_finally_runs_once(project, sent, status):
    code = """
        import time
        def sleeps(input=None):
            print("asleep")
            time.sleep(600)
    """
    project.write("steps.py", code)
    project.write("in.csv", "n\n" + "".join(f"{n}\n" for n in range(100_000)))
    project.write("out.csv", "old\n1\n")
    config = """
        strategies: [steps.py]
        execution: {parallel: 3}
        pipeline:
          - rows: [read: in.csv]
          - endless: [sql: "select a.n from rows a cross join rows b", write: out.csv]
          - a: [sleeps]
          - b: [{sleeps: , foreach: [1], parallel: 2}]
          - never: [use: [n: 1], write: never.csv]
        finally: [log: "cleaning up: ${run.status}"]
    """
    project.context(config)
    with subprocess.Popen([sys.executable, "-m", "pipecfg", "run", project.config], stderr=subprocess.PIPE) as process:
        assert all(b"asleep" in process.stderr.readline() for _ in "ab")
        while not any(project.folder.glob(".pipecfg-*/*")):
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(sent)
        log = process.communicate(timeout=PATIENCE)[1].decode()
    assert process.returncode == status and log.count("cleaning up: interrupted") == 1
    assert project.read("out.csv") == "old\n1\n"
    assert {path.name for path in project.folder.iterdir()} == {".pipecfg", "in.csv", "out.csv", "p.yaml", "steps.py"}


class TestLoads:
    @staticmethod
    def load(name, target, *between):
        steps = [f"{{read: {name}.csv, incremental: id}}", *between, f"write: {{{target}, mode: append}}"]
        return f"- {name}: [{', '.join(steps)}]\n"

    @pytest.mark.parametrize("tables", ["tt", "ab"])
    def test_loads_overlap_and_a_failed_one_catches_up(self, project, tables):
        target = "database: 'sqlite:///wh.db', table: {}".format
        config = self.load("a", target(tables[0]), "meet", "check: 'id < ${most}'") + self.load(
            "b", target(tables[1]), "meet"
        )

        def run(most):
            whole = f"environment: {{most: {most}}}\npipeline:\n{config}"
            project.context(whole, meeting(2), parallel=2, keep_going=True).execute()

        def ids():
            return sorted(id for table in set(tables) for id in column(project, f"select id from {table}"))

        for rows in (1, 2, 3):
            project.write("a.csv", "id\n" + "".join(f"{n}\n" for n in range(rows)))
            project.write("b.csv", "id\n" + "".join(f"{n + 10}\n" for n in range(rows)))
            if rows == 2:
                with pytest.raises(StepError):
                    run(1)
                assert ids() == [0, 10, 11]
            else:
                run(9)
        assert ids() == [0, 1, 2, 10, 11, 12]

    def test_a_source_asks_for_its_mark_after_an_earlier_job_has_dropped_the_target(self, project):
        project.write("in.csv", "id\n1\n")
        config = """
            - reset: [wait: x, execute: {database: "sqlite:///wh.db", sql: drop table if exists t}]
            - new: [{read: in.csv, incremental: id}]
            - load: [use: context:new, write: {database: "sqlite:///wh.db", table: t, mode: append}]
            - other: [tell: x]
        """
        for _ in range(2):
            project.result(config, *signals(), parallel=2)
            assert column(project, "select id from t") == [1]

    def test_resume_repeats_no_other_job_that_has_succeeded(self, project):
        down = {"a", "b"}

        def work(input, *, name):
            assert name not in down
            return input

        project.write("in.csv", "id\n1\n")
        project.write("new.csv", "id\n1\n")
        append = "write: {{path: {}.csv, mode: append}}".format
        config = f"- archive: [read: in.csv, {append('archive')}]\n{self.load('new', 'path: all.csv')}"
        config += "".join(f"- {name}: [use: context:archive, work: {name}, {append(name)}]\n" for name in "ab")
        pc = project.context(config, work, keep_going=True, history=True)
        failure_of(pc)
        down.remove("a")
        failure_of(pc, resume=True)
        down.clear()
        project.write("new.csv", "id\n1\n2\n")
        project.context(config, work, history=True).execute(resume=True)
        assert [project.read(f"{name}.csv") for name in ("archive", "a", "b")] == ["id\n1\n"] * 3
        assert project.read("all.csv") == "id\n1\n2\n"
        pc.execute(resume=True)  # nothing has failed, so it is an ordinary run
        assert project.read("archive.csv") == "id\n1\n1\n"

    def test_a_calls_answer_is_not_lost_to_a_job_that_fails(self, project):
        project.write("in.csv", "id\n1\n")

        @strategy(effects=True)
        def send(input):
            return [{"id": 1}]

        config = """
            - answer: [{read: in.csv, incremental: id}, send]
            - a: [use: context:answer, check: id < 0, write: {path: a.csv, mode: append}]
            - b: [use: context:answer, write: {path: b.csv, mode: append}]
        """
        assert statuses(project.failure(config, send, keep_going=True))["b"] == "not run"
        pc = project.context(config.replace("id < 0", "id > 0"), send, keep_going=True)
        assert "--repeat" in str(failure_of(pc))
        pc.execute(resume="repeat")
        assert project.read("a.csv") == project.read("b.csv") == "id\n1\n"

    def test_nested_configs_load_side_by_side(self, project):
        child = """
            environment: {name: a}
            pipeline:
              - {read: "${name}.csv", incremental: id}
              - meet
              - write: {path: "all_${name}.csv", mode: append}
        """
        project.write("child.yaml", child)
        config = "- {run_pipeline: {path: child.yaml, environment: {name: '${item}'}}, foreach: [a, b], parallel: 2}"
        for rows in ("id\n1\n", "id\n1\n2\n"):
            project.write("a.csv", rows)
            project.write("b.csv", rows)
            project.result(config, meeting(2), history=True)
            assert project.read("all_a.csv") == project.read("all_b.csv") == rows

    @pytest.mark.parametrize(
        ("child", "says"), [("", "must itself write"), (", write: {path: t.csv, mode: append}", "")]
    )
    def test_a_nested_loads_rows_are_not_handed_on(self, project, child, says):
        project.write("in.csv", "id\n1\n")
        project.write("child.yaml", f"pipeline: [{{read: in.csv, incremental: id}}{child}]")
        [(_, message)] = project.faults("- run_pipeline: child.yaml\n- write: {path: out.csv, mode: append}")
        assert says in message

    @pytest.mark.parametrize(
        ("first", "second", "waits"),
        [
            ("path: x.csv", "path: y.csv", False),
            ("path: x.csv", "path: x.csv", True),
            ("database: 'sqlite:///wh.db', table: x", "database: 'sqlite:///wh.db', table: y", True),
        ],
    )
    def test_runs_wait_only_for_a_shared_target_or_database_file(self, project, caplog, first, second, waits):
        wait, tell = signals()
        project.write("a.csv", "id\n1\n")
        project.write("b.csv", "id\n2\n")
        config = self.load("a", first, "tell: x", "wait: y") + self.load("b", second)
        contexts = [project.context(config, wait, tell), PipelineContext(project.config)]
        contexts[1].register(wait), contexts[1].register(tell)
        threads = [
            threading.Thread(target=pc.execute, kwargs={"only": job}) for pc, job in zip(contexts, "ab", strict=True)
        ]
        threads[0].start()
        wait(name="x")
        threads[1].start()
        while threads[1].is_alive() and "waiting for another run" not in caplog.text:
            time.sleep(0.01)
        assert threads[1].is_alive() == waits
        tell(name="y")
        for thread in threads:
            thread.join()
        assert 2 in list(project.result(f"- j: [read: {{{second}}}]")["id"])
