"""The conditions of a write, `where` and `delete_when`, which are in pipecfg's SQL whatever the target is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import polars as pl

from pipecfg.tables.actions import engine_named
from pipecfg.tables.columns import BOOLEAN, Columns
from pipecfg.tables.expr.functions import call
from pipecfg.tables.expr.tree import Expression, Literal
from pipecfg.tables.plan import Filter, InMemory


@dataclass(frozen=True)
class Condition:
    text: str
    names: Sequence[str]  # its columns, as it spells them
    bind: Callable[[Columns], Expression]

    def is_true(self, columns: Columns) -> Expression:
        """Return the condition as an expression that is false where it would be null."""
        return call("coalesce", self.bind(columns), Literal(BOOLEAN, False))

    def filter(self, rows: pl.DataFrame) -> pl.DataFrame:
        plan = Filter(InMemory(rows), self.bind(rows.schema))
        return engine_named("polars").compute([(plan, None)], None)[0].frame
