"""No option changes an answer: each case in `cases/` is run again in every way in which its rows are kept or redone."""

import random
import re
from dataclasses import dataclass
from textwrap import indent

import polars as pl
import pytest

from pipecfg import PipelineError
from tests.strategies.test_cases import CASES, frame_of, spelled, write_tables


@dataclass(frozen=True)
class Way:
    read: str = ""  # options of each `read`
    step: str = ""  # of each of the case's steps
    job: str = ""
    last: str = ""  # one more step of the job
    runs: int = 1
    cache: bool = False  # --cache
    as_config: bool = False  # the steps are a config of their own
    breaks: bool = False  # the first run fails after a write, and a second one finishes it
    resume: bool = False


WAYS = {
    "cached read": Way(read="cache: true", runs=2),
    "cached steps": Way(read="cache: true", step="cache: true", runs=2),
    "cached job": Way(job="cache: true", runs=2),
    "--cache": Way(cache=True, runs=2),
    "--cache of a cached read": Way(read="cache: true", cache=True, runs=2),
    "new files": Way(read="incremental: files"),
    "new rows": Way(read="incremental: id"),
    "a batch that is loaded again": Way(read="incremental: files", breaks=True),
    "cached steps of a batch": Way(read="incremental: files", step="cache: true", cache=True),
    "retry": Way(read="retry: {max_attempts: 2, delay: 0}", step="retry: {max_attempts: 2, delay: 0}"),
    "timeout": Way(read="timeout: 600", step="timeout: 600", job="timeout: 600"),
    "--resume": Way(breaks=True, resume=True),
    "--resume of a config": Way(as_config=True, breaks=True, resume=True),
    "config": Way(as_config=True),
    "loop": Way(job="foreach: [1, 2]", last="{limit: 0, when: item == 2}"),
    "cached parallel loop": Way(
        job="foreach: [1, 2]\nparallel: 2\ncache: true", last="{limit: 0, when: item == 2}", runs=2
    ),
}


def with_options(steps, options):
    """Add the options to each step."""
    blocks = re.split(r"\n(?=- )", steps.strip())
    if options:
        blocks = [re.sub(r"^- \w+$", r"\g<0>:", block) + "\n" + indent(options, "  ") for block in blocks]
    return "".join(f"{block}\n" for block in blocks)


def config_of(case, way, project):
    files = write_tables(case, project)
    reads = {name: with_options(f"- read: {file}", way.read) for name, file in files.items()}
    if way.breaks:
        reads = {name: f"{read}- write: copy of {name}.parquet\n" for name, read in reads.items()}
    other = f"- other:\n{indent(reads['other'], '  ')}" if "other" in reads else ""
    steps = with_options(case["steps"], way.step) + (way.last and f"- {way.last}\n")
    if way.as_config:
        project.write("steps.yaml", f"pipeline:\n{other}- result:\n{indent(steps, '  ')}")
        steps = "- run_pipeline: steps.yaml\n"
    result = f"- result:\n{indent(reads.get('input', '') + steps, '  ')}{indent(way.job, '  ')}\n"
    # What later steps see of the result: its rows, its types in pandas, and its extremes by value.
    return f"""{other}{result}\
- rows: [use: 'context:result', break_once, keep]
- frame: [use: 'context:result', keep_types]
- extremes: [use: 'context:result', describe, keep]
"""


def answers(case, way, project, **options):
    """Return what each run gave: a list of tables, or the message of its error."""
    seen, found, breaks = [], [], [True] * way.breaks

    def keep(input: pl.DataFrame):
        seen.append((str(input.schema), spelled(input)))

    def keep_types(input):
        seen.append(list(map(repr, input.dtypes)))

    def break_once(input: pl.DataFrame):
        assert not (breaks and breaks.pop()), "broken on purpose"
        return input

    config, functions = config_of(case, way, project), (keep, keep_types, break_once)
    while len(found) < way.runs:
        seen.clear()
        with project.context(config, *functions, cache=way.cache, history=way.resume, **options) as pc:
            try:
                pc.execute(resume=way.resume and not breaks)
                found.append(seen.copy())
            except PipelineError as error:
                if "broken on purpose" not in str(error):
                    found.append(str(error))
    return found


def fits(case, way):
    """A load without new rows has no columns, and one by `id` needs that column."""
    tables = [case[name] for name in ("input", "other") if name in case]
    if "incremental: id" in way.read:
        return bool(tables) and all(isinstance(table, str) and table.startswith("id") for table in tables)
    if "incremental" in way.read:
        return bool(tables) and all(isinstance(table, str) or len(frame_of(table)) for table in tables)
    return True


def pairs():
    """Yield each case with each way. A seeded share is quick, with more of the cases that are about readings."""
    draw = random.Random(0).random
    for name, case in CASES.items():
        for label, way in WAYS.items():
            if fits(case, way):
                is_quick = draw() < (0.2 if name.startswith("readings:") else 0.02)
                yield pytest.param(name, way, id=f"{name} - {label}", marks=() if is_quick else pytest.mark.slow)


@pytest.fixture(scope="module")
def plain_answers():
    return {}


@pytest.mark.parametrize(("name", "way"), list(pairs()))
def test_the_answer_stays(name, way, project, plain_answers):
    case = CASES[name]
    found = answers(case, way, project)
    if "incremental" in way.read and "Load the rows first" in found[0]:  # the step is only right for all rows
        assert re.search(r"limit|\bmatch:", case["steps"].lower()) or "other" in case
        return
    if "expect" not in case:
        assert all(isinstance(error, str) and re.search(case["says"], error, re.DOTALL) for error in found), found
        return
    if name not in plain_answers:
        [plain_answers[name]] = answers(case, Way(), project)
    assert plain_answers[name][0][1] == spelled(frame_of(case["expect"])), plain_answers[name]
    assert found == [plain_answers[name]] * way.runs


@pytest.mark.spark
@pytest.mark.slow
@pytest.mark.parametrize("way", ["cached steps", "new rows", "--cache", "loop"])
@pytest.mark.parametrize("name", ["a sort keeps the spelling", "ordered categories keep their order through a group"])
def test_the_answer_stays_on_spark(name, way, project):
    case, way = CASES[f"readings: {name}"], WAYS[way]
    assert answers(case, way, project, engine="spark") == answers(case, Way(), project) * way.runs


@pytest.mark.parametrize("file", ["in.json", "in.xlsx"])
@pytest.mark.parametrize("option", ["cache: true", "incremental: files"])
def test_text_from_other_formats_keeps_its_reading(project, file, option):
    project.result(f"- use: {{value: [{{amount: '$1,200.50'}}, {{amount: $90.00}}]}}\n- write: {file}")
    assert project.json(f"- read: {file}\n  {option}\n- aggregate: {{most: max(amount)}}") == [{"most": 1200.5}]


@pytest.mark.parametrize("is_large", [False, True])
def test_the_new_rows_of_a_file_keep_their_readings(project, monkeypatch, is_large):
    monkeypatch.setattr("pipecfg.storage.rows.is_large", lambda *_, **__: is_large)
    config, text = "- read: in.csv\n  incremental: id\n- aggregate: {most: max(amount)}", "id,amount\n"
    for first in (1, 3):
        project.write("in.csv", text := f'{text}{first},"${first},200.50"\n{first + 1},$90.00\n')
        assert project.json(config) == [{"most": first * 1000 + 200.5}]


@pytest.mark.parametrize("flag", [False, True])
def test_equal_rows_with_another_reading_miss_the_cache(project, flag):
    config = """
    - first: [{read: in.csv}, {limit: 1}]
      cache: true
    - total: [{use: "context:first"}, {aggregate: {total: sum(price)}, cache: true}]
    """
    for second, total in (("1.200,50 €", 1200), ("1.25 €", 1.2)):
        project.write("in.csv", f"id;price\n1;1.200 €\n2;{second}\n")
        assert project.result(config, cache=flag)["total"].tolist() == [total]


def test_a_secret_in_a_row_that_is_gone_stays_out_of_the_cache(project, monkeypatch):
    monkeypatch.setenv("WORD", "canary-canary")
    project.write("in.csv", "id,amount\n1,$1\n2,$2\n3,$3\n4,canary-canary\n")
    config = """
    environment: {word: "${secret('WORD')}"}
    pipeline:
      - first: [{read: in.csv}, {limit: 1}]
        cache: true
    """
    assert project.result(config)["amount"].tolist() == ["$1"]
    kept = [path for path in project.folder.glob(".pipecfg/**/*") if path.is_file()]
    assert kept
    assert not any(b"canary" in path.read_bytes() for path in kept)


def test_only_so_many_spellings_of_a_float_are_saved(project):
    project.write("in.csv", "x\n" + "".join(f"{n}.5\n" for n in range(50_000)))
    assert len(project.result("- read: in.csv\n  cache: true\n- distinct: x")) == 50_000
    kept = b"".join(path.read_bytes() for path in project.folder.glob(".pipecfg/**/*") if path.is_file())
    assert b'"9999.5' in kept
    assert b'"10000.5' not in kept


@pytest.mark.parametrize(
    ("suffix", "first", "second"),
    [("csv", "code\n007\n", "code\n10\n9\n"), ("jsonl", '{"code": "007"}\n', '{"code": 10}\n{"code": 9}\n')],
)
def test_codes_that_only_an_earlier_batch_showed_are_read_by_value(project, suffix, first, second):
    config = f"- read: in/*.{suffix}\n  incremental: files\n- sort: code"
    project.write(f"in/1.{suffix}", first)
    project.result(config)
    project.write(f"in/2.{suffix}", second)
    assert project.result(config)["code"].tolist() == ["9", "10"]
