"""Lays a table out as key=value folders, with one file in each."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path, PurePath
from urllib.parse import quote

import polars as pl

from pipecfg.errors import DataError
from pipecfg.io.discovery import NULL_PARTITION
from pipecfg.io.formats.partition_keys import to_text
from pipecfg.io.formats.registry import DEFAULT_FOLDER_FORMAT, format_by_suffix
from pipecfg.tables.columns import type_name

PartitionValues = tuple[str | None, ...]  # of the keys, as text

MAX_NAME = 255
BYTES_AT_ONCE = 256 << 20
_BOOKKEEPING = re.compile(r"_SUCCESS|_(common_)?metadata|\.DS_Store|\..+\.crc")


def check_keys(schema: pl.Schema, keys: Sequence[str]) -> None:
    """Refuse key columns that cannot name a folder."""
    for key in keys:
        if schema[key].is_nested() or schema[key] in (pl.Duration, pl.Binary, pl.Object):
            raise DataError(f"a folder cannot be named after '{key}', which is {type_name(schema[key])}")
        if not key:
            raise DataError("a folder cannot be named after a column without a name; rename it")


def split(rows: pl.LazyFrame, keys: Sequence[str], size: int) -> Iterator[tuple[PartitionValues, pl.LazyFrame]]:
    """Yield each partition's values and rows, from a table of `size` bytes. An empty table has no values."""
    if not keys:
        yield (), rows
        return
    schema = rows.collect_schema()
    names = schema.names()
    key_column = max(names, key=len) + "_"  # no column has this name
    texts = (to_text(pl.nth(names.index(key)), schema[key]).alias(str(level)) for level, key in enumerate(keys))
    keyed = rows.with_columns(pl.struct(texts).struct.json_encode().alias(key_column))
    key_expr = pl.selectors.last().as_expr()
    counts = dict(keyed.group_by(key_expr.alias("mark"), maintain_order=True).len().collect(engine="streaming").rows())
    if not counts:
        yield (), rows
        return
    values = {each: tuple(json.loads(each).values()) for each in counts}
    folders(keys, values.values())  # which refuses a value before any file is written
    for batch in _batches(counts, sum(counts.values()) * BYTES_AT_ONCE // size):
        chosen = keyed.filter(key_expr.is_in(batch))
        if len(batch) == 1:  # it may be of any size, so it streams
            parts = {batch[0]: chosen}
        else:
            groups = chosen.collect(engine="streaming").group_by(key_expr)
            parts = {each: part.lazy() for (each,), part in groups}
        for each, part in parts.items():
            yield values[each], part.drop(pl.selectors.last())


def folders(keys: Sequence[str], partitions: Collection[PartitionValues]) -> dict[PartitionValues, Path]:
    """Return the relative folder of each partition."""
    levels = [_folder_names(key, {each[level] for each in partitions}) for level, key in enumerate(keys)]
    return {each: Path(*(level[value] for level, value in zip(levels, each, strict=True))) for each in partitions}


def _batches(counts: dict[str, int], limit: int) -> Iterator[list[str]]:
    """Group as many partitions as fit in memory, so that each gets one file and only one file is ever open."""
    batch: list[str] = []
    rows = 0
    for each, count in counts.items():
        if batch and rows + count > limit:
            yield batch
            batch, rows = [], 0
        batch.append(each)
        rows += count
    yield batch


def _folder_names(key: str, values: Iterable[str | None]) -> dict[str | None, str]:
    encoded = {value: _encode(value) for value in values if value is not None}
    case_counts = Counter(text.lower() for text in encoded.values())
    names: dict[str | None, str] = {None: f"{_encode(key)}={NULL_PARTITION}"}
    for value, text in encoded.items():
        if case_counts[text.lower()] > 1:  # some file systems ignore case
            text = re.sub("(%..)|[A-Z]", lambda found: found[1] or f"%{ord(found[0]):02X}", text)
        names[value] = f"{_encode(key)}={text}"
        if len(names[value]) > MAX_NAME:
            raise DataError(
                f"'{key}' has a value that is too long for a folder's name ({MAX_NAME} characters once encoded): "
                f"{value[:40]!r}; partition by a shorter one"
            )
    return names


def _encode(text: str) -> str:
    """Percent-encode a name. Outer dots count too: one in front hides a folder, and Windows drops one at the end."""
    if text.upper() == NULL_PARTITION and text.isascii():
        return f"%5F{text[1:]}"
    return re.sub(r"^\.|\.$", "%2E", quote(text, safe=""))


def check_replaceable(label: str, entries: Iterable[tuple[PurePath, bool]]) -> None:
    """Refuse a folder that holds anything but partitions. Each entry is a path and whether it is a folder."""
    for path, is_folder in entries:
        in_partitions = all("=" in name[1:] for name in (path if is_folder else path.parent).parts)
        if not (in_partitions and (is_folder or _is_part(path))):
            raise DataError(
                f"{label} holds '{path.as_posix()}', which is no partition, so it is not replaced; "
                "move that away, or write to another folder"
            )


def _is_part(path: PurePath) -> bool:
    format = format_by_suffix(path.name)
    if format is None:
        return bool(_BOOKKEEPING.fullmatch(path.name))
    if len(path.parts) == 1:
        return bool(re.fullmatch(r"part-a?\d+|part-a\d{8}-[\w-]+", path.stem))
    return format is DEFAULT_FOLDER_FORMAT or bool(re.match(r"part-a?\d", path.name))  # other tools name theirs freely
