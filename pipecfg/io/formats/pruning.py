"""Tells from the least and greatest values of a table's parts which of them a filter may want."""

import io
import json
from collections.abc import Mapping
from typing import Any

import polars as pl

from pipecfg.tables.columns import DATE, FLOAT, INTEGER, TEXT, TIMESTAMP, TIMESTAMPTZ

Bounds = Mapping[str, tuple[pl.Series, pl.Series]]  # a column's least and greatest value in each part; null if unknown

ORDERED = (INTEGER, pl.Int32, pl.Int16, pl.Int8, FLOAT, TEXT, DATE, TIMESTAMP, TIMESTAMPTZ)
_MIRRORED = {"Gt": "Lt", "GtEq": "LtEq", "Lt": "Gt", "LtEq": "GtEq", "Eq": "Eq"}


def as_tree(predicate: pl.Expr | None) -> Any:
    """Return a predicate as Polars' JSON, which is its only form that can be taken apart."""
    try:
        return None if predicate is None else json.loads(predicate.meta.serialize(format="json"))
    except (pl.exceptions.PolarsError, ImportError):  # it calls a function that cannot be pickled
        return None


def _expression(tree: Any) -> pl.Expr:
    return pl.Expr.deserialize(io.StringIO(json.dumps(tree)), format="json")


def may_hold(tree: Any, bounds: Bounds, count: int) -> pl.Series:
    """Return for each part whether a predicate may be true for a row of it. In any doubt it may."""
    always = pl.repeat(True, count, eager=True)
    binary = tree.get("BinaryExpr", {}) if isinstance(tree, dict) else {}
    if (operator := binary.get("op")) in ("And", "LogicalAnd", "Or", "LogicalOr"):
        left, right = (may_hold(binary[side], bounds, count) for side in ("left", "right"))
        return left & right if operator.endswith("And") else left | right
    if tree is None or "Anonymous" in json.dumps(tree):
        return always
    names = set((expression := _expression(tree)).meta.root_names())
    if not names or not names <= bounds.keys():
        return always
    try:
        if all(bounds[name][0] is bounds[name][1] for name in names):  # each part has one value
            values = pl.DataFrame({name: bounds[name][0] for name in names})
            unknown = pl.any_horizontal(pl.all().is_null())
            return values.select(expression.fill_null(False) | unknown).to_series()
        if operator not in _MIRRORED:
            return always
        column, value = _expression(binary["left"]), _expression(binary["right"])
        if not column.meta.is_column():
            column, value, operator = value, column, _MIRRORED[operator]
        if not column.meta.is_column() or value.meta.root_names():
            return always
        least, greatest = map(pl.lit, bounds[names.pop()])
        tests = {"Gt": greatest > value, "GtEq": greatest >= value, "Lt": least < value, "LtEq": least <= value}
        return pl.select(tests.get(operator, tests["GtEq"] & tests["LtEq"]).fill_null(True)).to_series()
    except pl.exceptions.PolarsError:  # the query itself tells whether that is an error
        return always
