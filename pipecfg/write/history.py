"""The planner's part for `mode: history`: which versions of its keys a batch adds, and which it closes."""

import json
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, NamedTuple

import polars as pl

from pipecfg.column import DATE, EMPTY, FLOAT, INTEGER, TEXT, TIMESTAMP, TIMESTAMPTZ, common_type, type_name
from pipecfg.errors import DataError
from pipecfg.formats.json.writer import AS_WRITTEN, JSON_TEXT
from pipecfg.formats.options import WriteOptions
from pipecfg.write.columns import ColumnChange
from pipecfg.write.description import (
    Selection,
    TargetTable,
    cast_exactly,
    comparable,
    format_key,
    gathered,
    group_numbers,
    without_trailing_zeros,
)

VALID_FROM, VALID_TO = "valid_from", "valid_to"
_ABSENT = -1  # in place of a version's number: the key has no row at that time


class Versions(NamedTuple):
    key: tuple[str, ...]  # what identifies a version
    closed_keys: pl.DataFrame
    closed: pl.DataFrame  # the old versions that end, with their `valid_to`
    added: pl.DataFrame


def dated(rows: pl.LazyFrame, target: TargetTable, options: WriteOptions) -> pl.LazyFrame:
    """Return the rows with their times as `valid_from`, and for now as `valid_to` too, which needs the same type."""
    names = rows.collect_schema().names()
    for name in (VALID_FROM, VALID_TO):
        if target.columns is not None and name not in map(str.casefold, target.columns):
            raise DataError(f"{target.label} has no column '{name}', so it holds no history; write to a new table")
        if own := [own for own in names if own.casefold() == name and (own, own) != (options.at, VALID_FROM)]:
            raise DataError(f"`mode: history` writes '{own[0]}' itself; drop or rename that column first")
    if options.at is None:
        time = pl.repeat(_run_start(options), pl.len(), dtype=TIMESTAMPTZ)
    else:
        times = _as_times(rows.select(pl.nth(names.index(options.at))).collect().to_series())
        if times.has_nulls():
            raise DataError(f"'{options.at}' is null in {times.null_count():,} of the new rows, so it dates no version")
        time = pl.lit(times)
    return rows.with_columns(time.alias(VALID_FROM), time.alias(VALID_TO))


def plan_versions(
    rows: pl.DataFrame, deletes: pl.Series, target: TargetTable, columns: ColumnChange, options: WriteOptions
) -> Versions:
    """Compare `dated` rows, under the target's names, with its versions. `deletes` is true for each deletion."""
    key = [columns.name_of(name) for name in options.key]
    start, end, at = map(columns.name_of, (VALID_FROM, VALID_TO, options.at or VALID_FROM))
    compared = [name for name in rows.columns if name not in (*key, start, end, at)]
    keys = stored_keys(pl.DataFrame([rows[name] for name in key]), target, columns)
    old = _old_versions(keys, [*key, start, end, *compared, *columns.kept], target, columns, options)
    times = _in_one_type(target.label, rows[start], _as_times(old[start]), _as_times(old[end]))
    new_keys, old_keys = group_numbers([comparable(keys[name], old[name]) for name in key], rows.height, old.height)
    new_states, old_states = _states(rows, deletes, old, compared, target, columns)
    batch = pl.DataFrame({"key": new_keys, "time": times[0], "state": new_states}).with_row_index("row")
    past = pl.DataFrame({"key": old_keys, "start": times[1], "end": times[2], "old": old_states}).with_row_index("was")

    def refuse(found: pl.DataFrame, problem: str) -> None:
        if found.height:
            row = found["row"][0]
            raise DataError(f"the row ({format_key(keys[row])}) of {rows[start][row]} {problem}")

    twice = batch.filter(pl.col("state").n_unique().over("key", "time") > 1)
    refuse(twice, "is repeated with other values; give each version of a key a time of its own with `at`")
    current = pl.col("end").is_null()
    latest = past.group_by("key").agg(
        last=pl.coalesce("end", "start").max(),
        now=pl.col("old").filter(current).last(),
        open=pl.col("was").filter(current).last(),
    )
    batch = batch.join(latest, on="key", how="left").sort("time", "row")
    is_past = (pl.col("time") <= pl.col("last")).fill_null(False)
    refuse(
        _unlike_their_time(batch.filter(is_past), past),
        f"is not the version that {target.label} has for that time, and is no later than its key's last change there",
    )
    before = pl.coalesce(pl.col("state").shift().over("key"), "now", pl.lit(_ABSENT))
    changes = batch.filter(~is_past).filter(pl.col("state") != before)
    changes = changes.with_columns(
        next=pl.col("row").shift(-1).over("key"),
        heir=pl.when((pl.col("state") == _ABSENT).cum_sum().over("key") == 0).then("open"),
    )
    versions = changes.filter(pl.col("state") != _ABSENT).sort("row")
    added = rows[versions["row"]].with_columns(
        rows[start].gather(versions["next"]).alias(end),
        *(gathered(old[name], versions["heir"]) for name in columns.kept),
    )
    if options.delete_missing:  # the rows are all that there is now, so a key's last one is current, however old
        is_back = is_past & pl.col("open").is_null() & (pl.col("state") != _ABSENT)
        if (back := batch.unique("key", keep="last", maintain_order=True).filter(is_back).sort("row")).height:
            starts = _starts_of_returning(target.label, rows[start], back["last"], options).alias(start)
            blanks = (pl.repeat(None, back.height, eager=True).alias(name) for name in columns.kept)
            returning = rows[back["row"]].with_columns(starts, starts.clear(back.height).alias(end), *blanks)
            added = pl.concat([added, returning], how="vertical_relaxed")
    firsts = changes.unique("key", keep="first", maintain_order=True).drop_nulls("open")
    ended, ends = firsts["open"], rows[start].gather(firsts["row"])
    if options.delete_missing:
        missing = past.filter(current).join(batch, on="key", how="anti")
        ended = pl.concat([ended, missing["was"]])
        ends = pl.concat([ends, _ends_of_missing(target.label, rows[start], missing["start"], past["start"], options)])
    closed = old[ended].with_columns(ends.alias(end))
    closed_keys = pl.DataFrame([*(closed[name] for name in key), _as_times(closed[start])])
    return Versions((*key, start), closed_keys, closed, added)


def stored_keys(keys: pl.DataFrame, target: TargetTable, columns: ColumnChange) -> pl.DataFrame:
    """Return values, under the target's names, in the types of its columns."""
    return target.as_stored(keys, columns.after) if target.has_types and target.columns is not None else keys


def _old_versions(
    keys: pl.DataFrame, needed: Sequence[str], target: TargetTable, columns: ColumnChange, options: WriteOptions
) -> pl.DataFrame:
    """Return the versions of the batch's keys, or of all if missing ones are closed."""
    has = target.columns or {}
    if target.updates_rows:
        names = [name for name in needed if name in has]
    else:  # a version that ends is written anew
        names = [name for name, column in has.items() if name in needed or not column.has_default]
    selection = Selection(keys.clear(), others=True) if options.delete_missing else Selection(keys.unique())
    old = target.old_rows(names, selection) if names else pl.DataFrame()
    found = set(old.columns)
    lacking = (pl.repeat(None, old.height, eager=True).alias(name) for name in needed if name not in found)
    return pl.DataFrame([*old, *lacking])


def _states(
    rows: pl.DataFrame,
    deletes: pl.Series,
    old: pl.DataFrame,
    names: Sequence[str],
    target: TargetTable,
    columns: ColumnChange,
) -> tuple[pl.Series, pl.Series]:
    """Return a number for each new and each old row, the same for those whose values are stored alike."""
    new = pl.DataFrame([rows[name] for name in names])
    if names and (places := (~deletes).arg_true()).len():  # a deletion's other values need not fit
        filled = target.as_stored(new[places], columns.after) if old.height else new[places]
        positions = (~deletes).cum_sum().cast(INTEGER) - 1
        new = pl.DataFrame([gathered(values, positions.set(deletes, None)) for values in filled])
    else:
        names = []
    pairs = []
    for name in names:
        before = old[name]
        if name in columns.widened:  # it may have been text for want of a type
            with suppress(DataError):
                before = cast_exactly("", name, new[name].dtype, before)
        pair = comparable(new[name], before)
        if pair[0].dtype == AS_WRITTEN or (pair[0].dtype == TEXT and columns.after[name].is_json):
            pair = _plain_json(pair[0]), _plain_json(pair[1])
        elif pair[0].dtype == TEXT and rows[name].dtype.is_numeric() and not target.has_types:
            pair = without_trailing_zeros(pair[0]), without_trailing_zeros(pair[1])
        pairs.append(pair)
    ours, theirs = group_numbers(pairs, rows.height, old.height)
    return ours.set(deletes, _ABSENT), theirs


def _plain_json(values: pl.Series) -> pl.Series:
    """Return texts that are equal for JSON of the same meaning, whatever spelling and null fields a batch gave it."""

    def number(digits: str) -> tuple[int, int]:
        return Decimal(digits).as_integer_ratio()

    def record(members: list[tuple[str, Any]]) -> dict[str, Any]:
        return dict(sorted((name, value) for name, value in dict(members).items() if value is not None))

    def plain(text: str | None) -> str | None:
        with suppress(ValueError):
            return text and repr(json.loads(text, parse_int=number, parse_float=number, object_pairs_hook=record))
        return text

    texts = values.struct.field(JSON_TEXT) if values.dtype == AS_WRITTEN else values
    return pl.Series(list(map(plain, texts)), dtype=TEXT)


def _unlike_their_time(batch: pl.DataFrame, past: pl.DataFrame) -> pl.DataFrame:
    """Return those of the rows, which are in order of time, that differ from the version that was valid then."""
    if not batch.height:
        return batch
    paired = batch.join_asof(past.sort("start"), left_on="time", right_on="start", by="key", check_sortedness=False)
    valid = pl.when(pl.col("end").is_null() | (pl.col("time") < pl.col("end"))).then("old").fill_null(_ABSENT)
    return paired.filter(pl.col("state") != valid)


def _times_of_batch(times: pl.Series, starts: pl.Series, options: WriteOptions) -> pl.Series:
    """Return for each start the batch's latest time if that is later, or else the run's."""
    ends = times.sort().tail(1).new_from_index(0, len(starts))
    if times.dtype.is_temporal():
        now = pl.Series([_run_start(options)], dtype=TIMESTAMPTZ)
        now = (
            now
            if getattr(times.dtype, "time_zone", None)
            else pl.Series([now.item().astimezone().replace(tzinfo=None)])
        )
        latest, began = comparable(ends, starts)
        ends = ends.zip_with(latest > began, now.cast(times.dtype).new_from_index(0, len(starts)))
    return ends


def _starts_of_returning(label: str, times: pl.Series, ends: pl.Series, options: WriteOptions) -> pl.Series:
    """Return when keys come back whose last versions have these ends. Without a later time, that is at once."""
    starts = _times_of_batch(times, ends, options)
    latest, ended = comparable(starts, ends)
    return starts.zip_with(latest > ended, cast_exactly(label, VALID_FROM, times.dtype, ends))


def _ends_of_missing(
    label: str, times: pl.Series, starts: pl.Series, all_starts: pl.Series, options: WriteOptions
) -> pl.Series:
    """Return when the versions of missing keys end.

    Rows of one time are a list of that time. Rows of several times each tell their last change, and if none of those is
    news to the history, the latest may be from long before the keys went.
    """
    ends = _times_of_batch(times, starts, options)
    if len(starts) and times.n_unique() > 1:
        noticed = _times_of_batch(times, all_starts.sort().tail(1).new_from_index(0, len(starts)), options)
        ends = ends.zip_with(ends > noticed, noticed)
    latest, began = comparable(ends, starts)
    if (early := latest <= began).any():
        raise DataError(
            f"{label} has a version of {starts.filter(early)[0]} whose key is missing, but the new rows have "
            "no later time at which it could end"
        )
    return ends


def _run_start(options: WriteOptions) -> datetime:
    return options.started or datetime.now(UTC)


def _as_times(values: pl.Series) -> pl.Series:
    """Return a column that dates versions as dates, timestamps or numbers, which it may spell as text."""
    if values.dtype == AS_WRITTEN:
        values = values.struct.field(JSON_TEXT).str.strip_chars('"').alias(values.name)
    if values.dtype in (pl.Date, pl.Datetime, EMPTY) or values.dtype.is_numeric():
        return values
    if values.null_count() == len(values):
        return pl.repeat(None, len(values), eager=True).alias(values.name)
    for dtype in (DATE, TIMESTAMP, TIMESTAMPTZ, INTEGER, FLOAT) if values.dtype == TEXT else ():
        with suppress(DataError):
            return cast_exactly("", "", dtype, values).alias(values.name)
    raise DataError(
        f"'{values.name}' is {type_name(values.dtype)}, so it dates no version; cast it to a date or a time"
    )


def _in_one_type(label: str, new: pl.Series, *old: pl.Series) -> list[pl.Series]:
    dtype = new.dtype
    for values in old:
        if (common := common_type(dtype, values.dtype)) is None:
            kinds = f"{type_name(values.dtype)}, but the new rows by {type_name(new.dtype)}"
            raise DataError(f"{label} dates its versions by {kinds}; set `at` as before")
        dtype = common
    return [cast_exactly(label, VALID_FROM, dtype, values) for values in (new, *old)]
