"""The options of `write` for files."""

from dataclasses import dataclass


@dataclass(frozen=True)
class WriteOptions:
    format: str | None = None
    separator: str | None = None
    sheet: str | None = None
    partition_by: tuple[str, ...] = ()
