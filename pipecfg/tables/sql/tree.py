"""A column expression once its names and types are known: what every engine is given."""

from dataclasses import dataclass

import polars as pl


@dataclass(frozen=True)
class Expression:
    type: pl.DataType


@dataclass(frozen=True)
class Column(Expression):
    name: str


@dataclass(frozen=True)
class Literal(Expression):
    value: object


@dataclass(frozen=True)
class Call(Expression):
    """A function of one row. Operators and casts are calls too."""

    function: str
    arguments: tuple[Expression, ...]


@dataclass(frozen=True)
class SortKey:
    expression: Expression
    descending: bool = False
    nulls_last: bool = True
