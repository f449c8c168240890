"""Lets several processes write parts of one output, and puts the parts together."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

import polars as pl

from pipecfg.io.atomic import partitions
from pipecfg.io.formats.base import Format
from pipecfg.io.formats.partition_keys import save_without_keys, to_text
from pipecfg.io.formats.registry import PARQUET
from pipecfg.io.write_options import WriteOptions
from pipecfg.tables.columns import Columns


class Part(NamedTuple):
    path: Path
    values: partitions.PartitionValues
    marked: int  # formulas


@dataclass(frozen=True)
class PartWriter:
    """Writes and merges parts. It is pickled to Spark's workers."""

    folder: Path  # in the stage
    format: Format
    options: WriteOptions
    columns: Columns

    def write(self, rows: pl.DataFrame) -> Iterator[Part]:
        """Write the rows as one file for each partition. The names are new, so a retry never picks up a failed part."""
        keys = [
            pl.select(to_text(pl.lit(rows[key]), rows[key].dtype).alias(str(level))).to_series()
            for level, key in enumerate(self.options.partition_by)
        ]
        if not keys:
            yield self._part(rows, ())
            return
        groups = pl.DataFrame(keys).with_row_index().group_by(pl.exclude("index"), maintain_order=True).all()
        for values, indices in zip(groups.drop("index").rows(), groups["index"], strict=True):
            yield self._part(rows[indices], values)

    def save(self, rows: pl.LazyFrame, path: Path, in_partition: bool) -> Path:
        if in_partition and self.format.name == PARQUET.name:
            save_without_keys(rows, path, self.options.partition_by)
            return path
        return self.format.write_file(rows, path, self.options)

    def into_file(self, parts: Sequence[Part], path: Path) -> None:
        """Merge the parts into one file."""
        assert self.format.merge
        self._write_empty(path)
        if parts:
            self.format.merge([part.path for part in parts], path)

    def into_folder(self, parts: Sequence[Part], top: Path) -> None:
        """Move the parts into partition folders, under names that sort in the order of their rows."""
        top.mkdir()
        if not parts:
            self._write_empty(top / f"{partitions.FIRST_PART}.{self.format.suffix}")
        totals, seen = Counter(part.values for part in parts), Counter[object]()
        folders = partitions.folders(self.options.partition_by, totals)
        for path, values, _ in parts:
            (top / folders[values]).mkdir(parents=True, exist_ok=True)
            number = str(seen[values]).zfill(len(str(totals[values])))
            path.rename(top / folders[values] / f"part-{number}.{self.format.suffix}")
            seen[values] += 1

    def _part(self, rows: pl.DataFrame, values: partitions.PartitionValues) -> Part:
        self.options.marked.clear()
        path = self.save(rows.lazy(), self.folder / f"{uuid4().hex}.{self.format.suffix}", bool(values))
        return Part(path, values, sum(self.options.marked))

    def _write_empty(self, path: Path) -> Path:
        return self.save(pl.LazyFrame(schema=dict(self.columns)), path, in_partition=False)
