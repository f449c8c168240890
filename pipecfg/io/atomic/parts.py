"""An output that several processes write at once, each its own parts, which one of them then puts together."""

import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

import polars as pl

from pipecfg.io import formats
from pipecfg.io.atomic import partitions
from pipecfg.io.atomic.options import WriteOptions
from pipecfg.tables.columns import TEXT, Columns

FORMATS = ("csv", "jsonl", "parquet")


class Part(NamedTuple):
    path: Path
    values: partitions.Values


@dataclass(frozen=True)
class Parts:
    folder: Path  # in the stage
    format: str
    options: WriteOptions
    columns: Columns

    def write(self, rows: pl.DataFrame) -> Iterator[Part]:
        """Each call makes new files, so those of an attempt that failed are never taken for the next one's."""
        keys = [rows[key].cast(TEXT).alias(str(level)) for level, key in enumerate(self.options.partition_by)]
        if not keys:
            yield Part(self.save(rows.lazy(), self.folder / uuid4().hex), ())
            return
        groups = pl.DataFrame(keys).with_row_index().group_by(pl.exclude("index"), maintain_order=True).all()
        for values, places in zip(groups.drop("index").rows(), groups["index"], strict=True):
            yield Part(self.save(rows[places].lazy(), self.folder / uuid4().hex), values)

    def save(self, rows: pl.LazyFrame, path: Path) -> Path:
        module = import_module(f"{formats.__name__}.{self.format}")
        if hasattr(module, "sink"):
            module.sink(rows, path, self.options).collect()
        else:
            module.write(rows, path, self.options, None)
        return path

    def into_file(self, parts: Sequence[Part], path: Path) -> None:
        if self.format == "parquet" and parts:
            self.save(pl.scan_parquet([part.path for part in parts], glob=False, hive_partitioning=False), path)
            return
        header = self._without_rows(path).stat().st_size
        with path.open("ab") as whole:
            for part in parts:
                with part.path.open("rb") as rows:
                    rows.seek(header)
                    shutil.copyfileobj(rows, whole, 8 << 20)
                part.path.unlink()

    def into_folder(self, parts: Sequence[Part], top: Path) -> None:
        """The parts' names sort in the order of their rows."""
        top.mkdir()
        if not parts:
            self._without_rows(top / f"{partitions.PART}.{self.format}")
        totals, seen = Counter(part.values for part in parts), Counter[object]()
        folders = partitions.folders(self.options.partition_by, totals)
        for path, values in parts:
            (top / folders[values]).mkdir(parents=True, exist_ok=True)
            path.rename(top / folders[values] / f"part-{seen[values]:0{len(str(totals[values]))}}.{self.format}")
            seen[values] += 1

    def _without_rows(self, path: Path) -> Path:
        return self.save(pl.LazyFrame(schema=dict(self.columns)), path)
