"""Lets several processes write the parts of one output."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import polars as pl

from pipecfg.io.atomic import changes, partitions
from pipecfg.io.atomic.workers import Map, PartFolder, StoredFile, Workers, Workspace
from pipecfg.io.formats.base import Format
from pipecfg.io.formats.partition_keys import save_without_keys, to_text
from pipecfg.io.formats.registry import PARQUET
from pipecfg.io.spool import scan_spooled
from pipecfg.io.write_options import WriteOptions
from pipecfg.tables.columns import Columns
from pipecfg.tables.source_sink import Sink

Saved = TypeVar("Saved")
GetRemoval = Callable[[Workspace], changes.Removal]  # an upsert's keys are fetched by the task that needs them


class Part(NamedTuple):
    file: StoredFile
    values: partitions.PartitionValues = ()
    marked: int = 0  # formulas


@dataclass(frozen=True)
class Batch(Generic[Saved]):
    """What a worker has made of some consecutive rows."""

    rows: int
    parts: Sequence[Saved]
    keys: StoredFile | None  # of an upsert, with those of its deletions
    claimed: pl.DataFrame | None  # in a loop, the distinct values of the columns that `where` uses


BatchWriter = Callable[[pl.DataFrame], Batch[Any]]


class PartSink(Sink):
    """A sink whose rows other processes can write."""

    @abstractmethod
    def stage_parts(self, columns: Columns, run_all: Map) -> BatchWriter | None:
        """Return what those processes call with their rows; None if they cannot write this output.

        The commit gives them further tasks through `run_all`.
        """

    @abstractmethod
    def join(self, batches: Sequence[Batch[Any]]) -> None:
        """Take these batches, in this order, as the staged rows. Any other part is left out."""


def write_batch(
    folder: PartFolder,
    save: Callable[[Workspace, pl.DataFrame], Sequence[Saved]],
    options: WriteOptions,
    is_in_loop: bool,
    rows: pl.DataFrame,
) -> Batch[Saved]:
    """Save the rows that a write adds, and what tells which old ones it removes."""
    count, keys, claimed = rows.height, None, None
    with folder.workspace() as space:
        if options.where and is_in_loop:
            claimed = changes.claimed_values(rows.lazy(), options.where)
        if options.key:
            keys = spool(space, changes.only(rows.lazy(), options.key).collect())
            rows = changes.without_deletions(rows.lazy(), options).collect()
        return Batch(count, save(space, rows) if rows.height else [], keys, claimed)


def removal_of(
    workers: Workers, batches: Sequence[Batch[Any]], columns: Columns, options: WriteOptions
) -> GetRemoval | None:
    """Return the old rows that the batches replace. One task gathers and checks the keys of an upsert."""
    if not (files := [batch.keys for batch in batches if batch.keys]):
        return at_hand(changes.split_change(pl.LazyFrame(schema=dict(columns)), options)[1])
    key = options.key
    return _StagedKeys(workers.run(lambda space: spool(space, changes.keys_of(scan_spools(space, files), key))))


def at_hand(removal: changes.Removal | None) -> GetRemoval | None:
    return (lambda _: removal) if removal else None


class _StagedKeys:
    """Fetches an upsert's keys once, however many old files a task goes through."""

    def __init__(self, file: StoredFile) -> None:
        self._file = file
        self._removal: changes.Removal | None = None

    def __call__(self, space: Workspace) -> changes.Removal:
        if self._removal is None:
            keys = scan_spools(space, [self._file]).collect()
            self._removal = changes.Removal(keys.schema, keys, None)
        return self._removal


def claimed_by(batches: Sequence[Batch[Any]], columns: Columns) -> pl.LazyFrame:
    """Return what `changes.claim_rows` needs of the batches' rows."""
    values = [batch.claimed.lazy() for batch in batches if batch.claimed is not None]
    return pl.concat(values) if values else pl.LazyFrame(schema=dict(columns))


def spool(space: Workspace, rows: pl.DataFrame) -> StoredFile:
    """Keep rows as they are, for a later task."""
    rows.write_ipc(path := space.new_path(), compression="lz4")
    return space.keep(path)


def spool_part(space: Workspace, rows: pl.DataFrame) -> list[Part]:
    return [Part(spool(space, rows))]


def scan_spools(space: Workspace, files: Sequence[StoredFile]) -> pl.LazyFrame:
    return scan_spooled(list(map(space.fetch, files)))


def split_batch(rows: pl.DataFrame, keys: Sequence[str]) -> Iterator[tuple[partitions.PartitionValues, pl.DataFrame]]:
    """Yield each partition's values and rows."""
    if not keys:
        yield (), rows
        return
    texts = [
        pl.select(to_text(pl.lit(rows[key]), rows[key].dtype).alias(str(level))).to_series()
        for level, key in enumerate(keys)
    ]
    groups = pl.DataFrame(texts).with_row_index().group_by(pl.exclude("index"), maintain_order=True).all()
    for values, indices in zip(groups.drop("index").rows(), groups["index"], strict=True):
        yield values, rows[indices]


@dataclass(frozen=True)
class PartWriter:
    """Writes rows as the files of a folder, or as the pieces of one file."""

    format: Format
    options: WriteOptions

    def write(self, space: Workspace, rows: pl.DataFrame) -> list[Part]:
        """Write one file for each partition."""
        return [self.save(space, each.lazy(), values) for values, each in split_batch(rows, self.options.partition_by)]

    def save(self, space: Workspace, rows: pl.LazyFrame, values: partitions.PartitionValues) -> Part:
        path, options = space.new_path(f"part.{self.format.suffix}"), replace(self.options, marked=[])
        if values and self.format.name == PARQUET.name:
            save_without_keys(rows, path, options.partition_by)
        else:
            self.format.write_file(rows, path, options)
        return Part(space.keep(path), values, sum(options.marked))

    def write_spooled(self, workers: Workers, parts: Sequence[Part], names: Sequence[str]) -> list[Part]:
        """Write these columns of the parts that `spool_part` has made."""
        written = workers.map(partial(self._write_spooled, names), parts)
        return [part for each in written for part in each]

    def _write_spooled(self, names: Sequence[str], space: Workspace, part: Part) -> list[Part]:
        return self.write(space, changes.only(scan_spools(space, [part.file]), names).collect())

    def named(self, parts: Sequence[Part]) -> dict[Path, StoredFile]:
        """Return the parts by their paths in a new folder, which sort in the order of their rows."""
        totals, seen, files = Counter(part.values for part in parts), Counter[object](), {}
        folders = partitions.folders(self.options.partition_by, [values for values in totals if values]) | {(): Path()}
        for file, values, _ in parts:
            number = str(seen[values]).zfill(len(str(totals[values])))
            files[folders[values] / f"part-{number}.{self.format.suffix}"] = file
            seen[values] += 1
        return files
