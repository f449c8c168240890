"""The options of `write` for files."""

from dataclasses import dataclass, field
from typing import Literal

Mode = Literal["create", "append", "replace", "upsert", "replace_partitions"]


@dataclass(frozen=True)
class WriteOptions:
    format: str | None = None
    separator: str | None = None
    sheet: str | None = None
    partition_by: tuple[str, ...] = ()
    mode: Mode | None = None  # None replaces, but deletes no partition
    key: tuple[str, ...] = ()
    formulas: Literal["mark", "keep"] | None = None
    marked: list[int] = field(default_factory=list, compare=False)  # the formulas marked in each batch so far
