"""What function implementations share: the call site, and temporary columns.

A Polars expression is a tree, so a value that is used twice is computed into a temporary column first.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import polars as pl

from pipecfg.tables.expr.tree import Expression, Literal

Share = Callable[[pl.Expr], pl.Expr]


def column(name: str) -> pl.Expr:
    """Return the column of that name, even if Polars would take the name for a pattern."""
    if name == "*" or (name.startswith("^") and name.endswith("$")):
        return pl.col(f"^{pl.escape_regex(name)}$")
    return pl.col(name)


class TempColumns:
    """The temporary columns of one query, each in the first `with_columns` that has all its inputs."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._stages: list[list[pl.Expr]] = []
        self._stage_of: dict[str, int] = {}

    @property
    def names(self) -> list[str]:
        return list(self._stage_of)

    def share(self, value: pl.Expr) -> pl.Expr:
        """Return the value as a column, which has the frame's length and costs nothing to repeat."""
        if value.meta.is_column():
            return value
        stage = 1 + max((self._stage_of.get(name, -1) for name in value.meta.root_names()), default=-1)
        if stage == len(self._stages):
            self._stages.append([])
        name = f"__pipecfg_{self._label}_{len(self._stage_of)}"
        self._stage_of[name] = stage
        self._stages[stage].append(value.alias(name))
        return pl.col(name)

    def add_to(self, frame: pl.LazyFrame) -> pl.LazyFrame:
        for stage in self._stages:
            frame = frame.with_columns(stage)
        return frame


@dataclass(frozen=True)
class CallSite:
    """What a function's implementation may know of its call, besides the compiled arguments."""

    type: pl.DataType
    arguments: tuple[Expression, ...]
    share: Share

    @property
    def source(self) -> pl.DataType:
        return self.arguments[0].type

    def constant(self, index: int, default: Any = None) -> Any:
        """Return an argument's value if it is present and constant, else `default`."""
        argument = self.arguments[index] if index < len(self.arguments) else None
        return argument.value if isinstance(argument, Literal) else default


# Takes the CallSite, then a Polars expression for each argument.
Implementation = Callable[..., pl.Expr]


def method(name: str) -> Implementation:
    """Implement a function as one Polars method of its first argument, such as `str.starts_with`."""
    namespace, _, last = name.rpartition(".")
    return lambda _, value, *rest: getattr(getattr(value, namespace) if namespace else value, last)(*rest)
