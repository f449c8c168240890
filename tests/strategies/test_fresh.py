import time
from datetime import UTC, date, datetime, timedelta, timezone

import pytest

from pipecfg import StepError

CHECK = "- check: {fresh: {column: AT, within: 1 day}}"
SPELLINGS = {
    "naive": lambda moment: f"{moment:%Y-%m-%d %H:%M:%S}",
    "east": lambda moment: moment.astimezone(timezone(timedelta(hours=9))).isoformat(timespec="seconds"),
    "west": lambda moment: moment.astimezone(timezone(timedelta(hours=-8))).isoformat(timespec="seconds"),
}


def is_fresh(project, cell, read="in.csv", **options):
    project.write("in.csv", f"n,at\n1,\n2,{cell}\n")
    try:
        assert len(project.result(f"- read: {read}\n{CHECK}", **options)) == 2
    except StepError as error:
        assert "not fresh: its newest 'AT' is 20" in str(error) and "not within 1 day" in str(error)
        return False
    return True


@pytest.mark.parametrize("read", ["in.csv", "{path: in.csv, types: {at: text}}"])
def test_a_time_is_fresh_to_the_hour_and_a_date_for_its_whole_day(project, read):
    for spell in SPELLINGS.values():
        cells = [spell(datetime.now(UTC) - timedelta(hours=hours)) for hours in (23, 25)]
        assert [is_fresh(project, cell, read) for cell in cells] == [True, False]
    assert [is_fresh(project, date.today() - timedelta(days), read) for days in (1, 2)] == [True, False]


@pytest.mark.slow
@pytest.mark.spark
@pytest.mark.parametrize("read", ["in.csv", "{path: in.csv, types: {at: text}}"])
def test_spark_agrees(project, read):
    cells = [SPELLINGS["east"](datetime.now(UTC) - timedelta(hours=hours)) for hours in (23, 25)]
    assert [is_fresh(project, cell, read, engine="spark") for cell in cells] == [True, False]


@pytest.mark.parametrize(
    ("steps", "says"),
    [
        ("- use: {value: []}", "has no rows, so it is not fresh"),
        ("- use: {value: [{at: 2001-01-01}]}\n- filter: at > '2020-01-01'", "has no rows, so it is not fresh"),
        ("- use: {value: [{at: null}]}", "has only nulls"),
        ("- use: {value: [{at: soon}]}", "soon"),
    ],
)
def test_a_table_without_times_is_not_fresh(project, steps, says):
    assert says in str(project.failure(f"{steps}\n{CHECK}\n- write: out.csv"))
    assert not (project.folder / "out.csv").exists()


@pytest.mark.parametrize(
    ("config", "says"),
    [
        ("- read: in.csv\n- check: {fresh: {column: n, within: 1 day}}", "'n' is integer"),
        ("- read: in.csv\n- check: {fresh: {column: att, within: 1 day}}", "Did you mean 'at'?"),
        ("- read: in.csv\n- check: {fresh: {column: at, within: 1}}", "a length of time"),
        ("- read: in.csv\n- check: {fresh: {column: at, within: 99999999999 weeks}}", "a length of time"),
        ("- read: in.csv\n- check: {fresh: {column: at}}", "within"),
        (f"- {{read: in.csv, incremental: n}}\n{CHECK}", "a job of its own"),
        (f"- {{read: in.csv, incremental: n}}\n- write: {{path: t.csv, mode: append}}\n- read: t.csv\n{CHECK}", "own"),
    ],
)
def test_faults(project, config, says):
    project.write("in.csv", "n,at\n1,2020-01-01\n")
    assert says in project.faults(config)[0][1]


@pytest.mark.parametrize("flags", [[], ["--cache"]])
def test_the_cache_does_not_keep_a_table_fresh(project, monkeypatch, flags):
    project.write("in.csv", f"at\n{datetime.now(UTC).isoformat()}\n")
    config = "- a: [read: in.csv, check: {fresh: {column: at, within: 1 hour}}]\n  cache: true"
    assert project.command("run", config, *flags).exit_code == 0

    class Later(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.fromtimestamp(time.time() + 7200, tz)

    monkeypatch.setattr("pipecfg.strategies.checks.datetime", Later)
    assert "not fresh" in project.command("run", config, *flags).stderr
