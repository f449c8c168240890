import json
import os
import random
import subprocess
import sys
import time

import pytest

from pipecfg.state.cache.digests import Uncacheable, digest
from pipecfg.state.cache.entries import CacheEntry, CacheFolder

KEY = digest("a")


@pytest.mark.parametrize("suffix", ["json", "0.parquet"])
@pytest.mark.parametrize("damage", [lambda old: old[:9], lambda old: old.replace(b"41", b"42"), lambda _: b"[]"])
def test_a_damaged_entry_is_a_miss(tmp_path, suffix, damage):
    entries, entry = CacheFolder(tmp_path), CacheEntry({"n": 41}, [b"the 41 rows"])
    entries.put(KEY, entry)
    assert entries.get(KEY) == entry
    path = entries.folder / f"{KEY}.{suffix}"
    path.write_bytes(damage(path.read_bytes()))
    assert entries.get(KEY) is None


def test_the_least_recently_used_go(tmp_path, monkeypatch):
    monkeypatch.setenv("PIPECFG_CACHE_MB", "1")
    entries = CacheFolder(tmp_path)
    for age, name in enumerate("abc"):
        entries.put(digest(name), CacheEntry("x" * 300_000))
        os.utime(entries.folder / f"{digest(name)}.json", (age, age))
    entries.get(KEY)
    entries.put(digest("d"), CacheEntry("x" * 300_000))
    assert set(entries.files_by_key()) == set(map(digest, "acd"))
    with pytest.raises(Uncacheable, match="larger than the cache"):
        entries.put(KEY, CacheEntry("x" * 2_000_000))


def test_a_home_that_cannot_be_written_fails_no_run(project, run):
    project.write(".pipecfg", "a file")
    done = run("- use: 1\n  cache: true")
    assert (done.result, "cannot be written" in done.reasons) == (1, True)


def test_the_command_clears_only_entries(project):
    config = "- use: 1\n  cache: true"
    project.command("run", config)
    assert "main: use is reused from the cache" in project.command("run", config).stderr
    other = project.write(".pipecfg/cache/mine.json", "{}")
    assert "p.yaml  main: use\n1 entry" in project.command("cache", config).stdout
    assert "removed 1 entry" in project.command("cache", config, "--clear").stdout
    assert list(other.parent.iterdir()) == [other]


@pytest.mark.slow
def test_eight_runs_at_once_with_some_killed(project):
    project.write("steps.py", "import polars as pl\ndef rows(*, n): return pl.select(n=pl.int_range(n * 100))")
    steps = "".join(f"- j{n}:\n  - rows: {n}\n    cache: true\n" for n in range(1, 31))
    union = ", ".join(f"'context:j{n}'" for n in range(2, 31))
    last = f"- all:\n  - use: context:j1\n  - union: [{union}]\n  - aggregate: {{total: sum(n)}}"
    project.context(f"strategies: [steps.py]\npipeline:\n{steps}{last}")
    command = [sys.executable, "-m", "pipecfg", "run", project.config, "--cache", "--format", "json"]
    expected = [{"total": sum(sum(range(n * 100)) for n in range(1, 31))}]
    runs = [subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) for _ in range(8)]
    while not list(project.folder.glob(".pipecfg/cache/*.json")) and runs[0].poll() is None:
        time.sleep(0.01)
    pauses = random.Random(7)
    for each in runs[:4]:
        time.sleep(pauses.uniform(0, 0.15))
        each.kill()
    outputs = [each.communicate() for each in runs]
    assert [json.loads(out) for out, _ in outputs[4:]] == [expected] * 4
    after = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(after.stdout) == expected
    assert after.stderr.count("rows is reused") == 30
