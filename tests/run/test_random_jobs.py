"""Random graphs of jobs end alike in order and side by side, also after failures and resumes."""

import random
import sqlite3
import time
from contextlib import closing

import pytest

from pipecfg import PipelineContext, StepError
from pipecfg.bind.values import as_table
from pipecfg.plugins import strategy
from pipecfg.run.runner import Keep
from pipecfg.state.history.runs import History
from pipecfg.tables.actions import Count
from pipecfg.tables.table import LazyTable

DATABASE = "database: 'sqlite:///wh.db', table: "
TARGETS = ["path: f.csv", "path: g.csv", f"{DATABASE}t", f"{DATABASE}u"]


def random_config(rng):
    lines, written, jobs = ["pipeline:"], [], []
    for number in range(rng.randint(3, 8)):
        name, starts = f"j{number}", ["read: in.csv", f"use: [n: {number}]", f"fetch: {number}"]
        starts += [f"use: context:{job}" for job in jobs] + [f"read: {{{target}}}" for target in written]
        starts += [f"union: ['context:{job}', 'context:{rng.choice(jobs)}']" for job in jobs[-2:]]
        steps = [rng.choice(starts)]
        for _ in range(rng.randint(0, 3)):
            target = rng.choice(TARGETS)
            choices = {
                f"derive: {{n: n + {number}}}": 2,
                "pause": 2,
                f"fails_late: {name}": 1.5,
                f"crash: {name}": 1,
                f"{{crash: {name}, on_failure: skip, when: false}}": 0.3,
                f"{{check: n < 900, rejects: bad_{name}}}": 0.5,
                f"write: {{{target}, mode: append}}": 3,
                f"write: {{{target}, mode: replace}}": 0.7,
                f"write: own_{name}.csv": 1,
            }
            steps += rng.choices(list(choices), list(choices.values()))
            written += [target] if target in steps[-1] else []
        lines += [f"  - {name}:", *(f"    - {step}" for step in steps)]
        lines += [f"    needs: [{rng.choice(jobs)}]"] if jobs and rng.random() < 0.2 else []
        jobs.append(name)
    return "\n".join(lines), jobs


class Trial:
    """One copy of a project, run with its own settings."""

    def __init__(self, folder, config, down, **settings):
        folder.mkdir()
        (folder / "in.csv").write_text("n\n1\n2\n")
        (folder / "p.yaml").write_text(config)
        self.folder, self.pc = folder, PipelineContext(folder / "p.yaml", history=True, **settings)

        def pause(input):
            time.sleep(random.random() / 100)
            return input

        def crash(input, *, name):
            assert name not in down
            return input

        @strategy(lazy=True, effects=False, passes_on=True)
        def fails_late(input: LazyTable, *, name: str):
            """Puts off its failure, as a `check` does, but can be mended without an edit to the config."""
            Count(input, lambda _: crash(None, name=name)).defer()
            return input

        for function in (pause, crash, fails_late):
            self.pc.register(function)
        self.pc.register(lambda *, n: pause([{"n": n}]), "fetch")

    def run(self, **selection):
        try:
            self.pc.execute(**selection)
            failures = []
        except StepError as error:
            failures = [(failure.job, failure.line, type(failure.__cause__)) for failure in error.failures]
        record = History(self.folder).run(self.pc.run_id)
        return {
            "failures": failures,
            "store": [(name, list(as_table(rows))) for name, rows in self.pc.store.raw.items()],
            "targets": self.targets(),
            "history": [record["status"], *((job["name"], job["status"]) for job in record["jobs"])],
            "steps": [step["status"] for step in record["steps"]],
            "files": sorted(tuple(map(str, file.values())) for file in record["files"] if file["verb"] == "wrote"),
        }

    def targets(self):
        found = {path.name: path.read_text().split() for path in self.folder.glob("*.csv")}
        with closing(sqlite3.connect(self.folder / "wh.db")) as database:
            for (table,) in database.execute("select name from sqlite_master where name in ('t', 'u')").fetchall():
                found[table] = [str(n) for (n,) in database.execute(f"select n from {table} order by rowid")]
        return found


@pytest.mark.parametrize("seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 24))])
def test_a_graph_ends_alike_in_order_and_side_by_side(tmp_path, seed):
    rng, down = random.Random(seed), set()
    config, jobs = random_config(rng)

    def trial(name, **settings):
        return Trial(tmp_path / name, config, down, **settings)

    plain = trial("plain").run()
    assert not plain["failures"], config
    assert trial("parallel", parallel=4).run() == plain, config
    freeing = trial("freeing", parallel=3)
    freeing.pc.keep = Keep(every_result=False)
    assert freeing.run()["targets"] == plain["targets"], config

    down.update(rng.sample(jobs, 3))
    one, many, halting = (
        trial("one", keep_going=True),
        trial("many", keep_going=True, parallel=4),
        trial("halt", parallel=4),
    )
    failed = one.run()
    assert many.run() == failed, config
    assert bool(halting.run()["failures"]) == bool(failed["failures"]), config

    down.clear()
    if failed["failures"]:
        resumed = one.run(resume=True)
        assert not resumed["failures"] and many.run(resume=True) == resumed, config
        assert halting.run(resume=True)["targets"] == plain["targets"], config


def random_loads(rng):
    lines, jobs = ["pipeline:"], []
    for number in range(rng.randint(3, 5)):
        name, target = f"j{number}", rng.choice(TARGETS)
        starts = [f"{{read: from_{name}.csv, incremental: n}}"] * 2 + [f"use: context:{job}" for job in jobs[-1:]]
        between = rng.sample(["pause", f"crash: {name}", f"fails_late: {name}", "derive: {n: n + 1}"], 2)
        start = rng.choice(starts)
        target = target if "incremental" in start else f"path: own_{name}.csv"
        lines += [
            f"  - {name}:",
            *(f"    - {step}" for step in (start, *between, f"write: {{{target}, mode: append}}")),
        ]
        jobs.append(name)
    return "\n".join(lines), jobs


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
def test_loads_end_alike_in_order_and_side_by_side(tmp_path, seed):
    rng, down = random.Random(seed), set()
    config, jobs = random_loads(rng)
    trials = [Trial(tmp_path / str(n), config, down, keep_going=True, parallel=n) for n in (1, 4)]
    for day in range(1, 4):
        down.update(rng.sample(jobs, 2)) if day == 2 else down.clear()
        for trial in trials:
            for number, job in enumerate(jobs):
                rows = "".join(f"{100 * number + 10 * n}\n" for n in range(day))
                (trial.folder / f"from_{job}.csv").write_text(f"n\n{rows}")
        one, many = (trial.run(resume=day == 3) for trial in trials)
        assert (one["failures"], one["targets"]) == (many["failures"], many["targets"]), config
    loaded = [rows for name, rows in many["targets"].items() if not name.startswith(("in.", "from_"))]
    assert not many["failures"] and sum(len(set(rows) - {"n"}) for rows in loaded) == 3 * len(jobs), config
    assert all(len(set(rows)) == len(rows) for rows in loaded), config
