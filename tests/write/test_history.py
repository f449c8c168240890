"""`mode: history`, against a plain model of it."""

import random
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import polars as pl
import pytest

from pipecfg import StepError
from tests.write.targets import KINDS, Target, mysql, postgres  # noqa: F401 - fixtures


def applied(versions, batch, delete_missing):
    """Return the versions, each [id, k, from, to], after a batch of (id, k, time); None if it is an error."""
    versions = [list(version) for version in versions]
    last_change = max((version[2] for version in versions), default=date.min)
    if len({(id, time) for id, _, time in batch}) < len(set(batch)):
        return None
    for id, k, time in sorted(batch, key=lambda row: row[2]):
        own = [version for version in versions if version[0] == id]
        valid = next((version for version in own if version[2] <= time < (version[3] or date.max)), None)
        if (valid[1] if valid else "gone") == k:
            continue
        if any(time <= (version[3] or version[2]) for version in own):
            return None
        if valid:
            valid[3] = time
        if k != "gone":
            versions.append([id, k, time, None])
    latest = max(time for _, _, time in batch)
    is_stale = latest <= last_change and len({time for _, _, time in batch}) > 1
    for version in versions if delete_missing else ():
        if version[3] is None and version[0] not in {id for id, _, _ in batch}:
            version[3] = latest if latest > version[2] and not is_stale else date.today()
    for id, k in {id: k for id, k, _ in sorted(batch, key=lambda row: row[2])}.items() if delete_missing else ():
        ends = [version[3] for version in versions if version[0] == id]
        if k != "gone" and None not in ends:
            versions.append([id, k, latest if latest > max(ends) else date.today(), None])
    return sorted(versions, key=lambda version: (version[0], version[2]))


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind in ("csv", "sqlite") else pytest.mark.slow) for kind in KINDS]
)
def test_random_batches_leave_what_a_model_does(project, request, kind):
    rng, target, versions, refused = random.Random(kind), Target(project, request, kind), [], 0
    batch = [(0, "a", date(2024, 1, 1))]
    for turn in range(20):
        delete_missing = rng.random() < 0.2
        expected = applied(versions, batch, delete_missing)
        rows = [dict(zip(("id", "k", "day"), row, strict=True)) for row in batch]
        options = {"key": "id", "at": "day", "delete_when": "k = 'gone'", "delete_missing": delete_missing}
        if expected is None:
            refused += 1
            with pytest.raises(StepError, match=r"no later than|repeated"):
                target.write(rows, mode="history", **options)
        else:
            target.write(rows, mode="history", **options)
            versions = expected
        found = [
            [row[name] for name in ("id", "k", "valid_from", "valid_to")] for row in target.rows("id", "valid_from")
        ]
        assert found == [[id, k, str(start), end and str(end)] for id, k, start, end in versions], batch
        if rng.random() > 0.15:  # or else the same batch comes again
            days = (date(2024, 1, 1) + timedelta(3 * turn + rng.randrange(-2, 6)) for _ in range(rng.randrange(1, 6)))
            batch = [(rng.randrange(4), rng.choice(["a", "a", "b", "gone"]), day) for day in days]
    assert len(versions) > 5 and refused < 15


@pytest.mark.parametrize("kind", KINDS)
def test_without_at_a_version_dates_from_the_run(project, request, kind):
    target, times = Target(project, request, kind), []
    values = {"x": 0.1, "price": Decimal("1.50"), "at": datetime(2024, 3, 1, 9, 30, 0, 5), "flag": True, "note": "=a\n"}
    for ids, k in [([1, 2], "a"), ([1, 2], "a"), ([1], "b")]:
        times.append(datetime.now(UTC))
        rows = pl.DataFrame([{"id": id, "k": k} | values for id in ids])
        target.write(rows, mode="history", key="id", delete_missing=True)
    first, second, other = target.rows("id", "valid_from")
    assert [row["k"] for row in (first, second, other)] == ["a", "b", "a"]
    assert first["valid_to"] == second["valid_from"] == other["valid_to"] and second["valid_to"] is None
    began, changed = (datetime.fromisoformat(row["valid_from"]) for row in (first, second))
    assert times[0] <= began <= times[1] and times[2] <= changed <= datetime.now(UTC)


@pytest.mark.parametrize(
    ("first", "second", "end"),
    [
        ([1, 1, 9], [1, 9], None),  # the key was still there on the 9th, and nothing tells when it went
        ([1, 1, 9], [1, 12], "2024-01-12"),
        ([1, 9, 9], [9, 9], "2024-01-09"),  # the list of the 9th has been corrected
    ],
)
def test_a_missing_key_does_not_end_at_another_rows_old_change(project, request, first, second, end):
    target, today = Target(project, request, "csv"), date.today()
    for days in (first, second):
        rows = [{"id": id, "k": day, "day": date(2024, 1, day)} for id, day in enumerate(days, 3 - len(days))]
        target.write(rows, mode="history", key="id", at="day", delete_missing=True)
    assert target.rows("id", "valid_from")[0]["valid_to"] in ([end] if end else [str(today), str(date.today())])
