"""The options of `write`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from pipecfg.io.formats.excel.sheet import Layout
    from pipecfg.tables.columns import Columns

from pipecfg.io.conditions import Condition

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
    new_columns: Literal["add", "fail"] | None = None
    delete_when: Condition | None = None  # in an upsert: the new rows that stand for a deletion
    where: Condition | None = None  # in a replace: the old rows that go; `write` tests that the new ones meet it
    layout: "Callable[[Columns], Layout] | None" = None  # of a sheet, once its columns are certain
    storage: Mapping[str, Any] | None = field(default=None, repr=False, compare=False)
    marked: list[int] = field(default_factory=list, compare=False)  # the formulas marked in each batch so far
