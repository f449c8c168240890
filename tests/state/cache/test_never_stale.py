"""After any edit, a cached run equals a fresh one, and a rerun hits."""

import random
import re
import sys

import pytest

from pipecfg import StepError

FILES = {
    "data/a.csv": "k,n\na,1\nb,2\n",
    "rate.txt": "1",
    "helper.py": "def bonus(): return 1\n",
    "steps.py": """
        from pipecfg import StepContext
        GLOBAL = 1
        def _adding(closed):
            return lambda n: n + closed
        _add = _adding(1)
        def scale(df, *, by):
            from helper import bonus
            return df.assign(n=_add(df["n"] * by) + GLOBAL * 10 + bonus() * 100 + 1000 * 1)
        def gate(df, *, shut):
            assert not shut
            return df
        def rated(df, context: StepContext, *, file):
            return df.assign(total=df["total"] * int(context.path(file).read_text()))
        """,
    "config.yaml": """
        environment: {by: 1, shut: false}
        strategies: [steps.py]
        pipeline:
          - clean:
              - read: data/*.csv
              - check: {rules: n < 8}
                rejects: bad
              - scale: {by: "${by}"}
                store: scaled
            cache: true
          - totals:
              - use: context:clean
              - gate: {shut: "${shut}"}
              - derive: {n: n + 1}
              - aggregate: {by: k, total: sum(n)}
              - rated: {file: rate.txt}
                cache: true
        """,
}
DIGITS = [
    ("data/a.csv", r"b,\d"),
    ("rate.txt", r"\d"),
    ("helper.py", r"return \d"),
    ("steps.py", r"GLOBAL = \d"),
    ("steps.py", r"_adding\(\d"),
    ("steps.py", r"1000 \* \d"),
    ("config.yaml", r"n \+ \d"),
    ("config.yaml", r"by: \d"),
]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_cached_run_equals_a_fresh_one(project, run, edit, seed, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    dice, environment = random.Random(seed), {}
    for name, text in FILES.items():
        project.write(name, text)

    def outcome(cache, **settings):
        done = run(project.read("config.yaml"), cache=cache, environment=environment | settings)
        return {name: table.to_csv() for name, table in done.store.items()}, done

    for turn, change in enumerate(dice.sample([*DIGITS, "environment", "file", "failure"] * 2, 22)):
        digit = dice.randint(1, 9)
        if change == "environment":
            environment = dice.choice([{}, {"by": digit}])
        elif change == "file":
            project.write(f"data/more{turn}.csv", f"k,n\nc,{digit}\n")
        elif change == "failure":
            project.write("data/a.csv", project.read("data/a.csv") + f"d,{digit}\n")
            with pytest.raises(StepError):
                outcome(True, shut=True)
        else:
            old = re.search(change[1], project.read(change[0]))[0]
            edit(change[0], old, f"{old[:-1]}{digit}")
        fresh, (cached, first), (again, second) = outcome(None)[0], outcome(True), outcome(True)
        assert cached == again == fresh, change
        assert change != "failure" or "clean" in first.hits
        assert {"clean", "rated"} <= set(second.hits), second.reasons
