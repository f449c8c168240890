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
from pipecfg.io.write_options import WriteOptions
from pipecfg.tables.columns import TEXT, Columns


class Part(NamedTuple):
    path: Path
    values: partitions.PartitionValues


@dataclass(frozen=True)
class PartWriter:
    """Writes and merges parts. It is pickled to Spark's workers."""

    folder: Path  # in the stage
    format: Format
    options: WriteOptions
    columns: Columns

    def write(self, rows: pl.DataFrame) -> Iterator[Part]:
        """Write the rows as one file for each partition. The names are new, so a retry never picks up a failed part."""
        keys = [rows[key].cast(TEXT).alias(str(level)) for level, key in enumerate(self.options.partition_by)]
        if not keys:
            yield Part(self.save(rows.lazy(), self._new_path()), ())
            return
        groups = pl.DataFrame(keys).with_row_index().group_by(pl.exclude("index"), maintain_order=True).all()
        for values, indices in zip(groups.drop("index").rows(), groups["index"], strict=True):
            yield Part(self.save(rows[indices].lazy(), self._new_path()), values)

    def save(self, rows: pl.LazyFrame, path: Path) -> Path:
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
        for path, values in parts:
            (top / folders[values]).mkdir(parents=True, exist_ok=True)
            number = str(seen[values]).zfill(len(str(totals[values])))
            path.rename(top / folders[values] / f"part-{number}.{self.format.suffix}")
            seen[values] += 1

    def _new_path(self) -> Path:
        return self.folder / f"{uuid4().hex}.{self.format.suffix}"

    def _write_empty(self, path: Path) -> Path:
        return self.save(pl.LazyFrame(schema=dict(self.columns)), path)
