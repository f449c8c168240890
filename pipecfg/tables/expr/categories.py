"""Ordered categories, which are text that compares and sorts in an order of its own. Their type is a Polars `Enum`."""

from collections.abc import Sequence

import polars as pl

from pipecfg.errors import ColumnTypeError
from pipecfg.tables.columns import EMPTY
from pipecfg.tables.expr.coercion import describe, is_text_literal, search_word
from pipecfg.tables.expr.tree import Expression, Literal

_BY_ORDER = ("<", "<=", ">", ">=", "greatest", "least")


def shared_categories(function: str, operands: Sequence[Expression]) -> pl.Enum | None:
    """Return the ordered categories that all the operands are of, or None if they are to be taken as text."""
    ordered = next((each for each in operands if isinstance(each.type, pl.Enum)), None)
    if ordered is None or not isinstance(dtype := ordered.type, pl.Enum):
        return None
    labels = dtype.categories.to_list()
    for other in operands:
        is_label = isinstance(other, Literal) and is_text_literal(other) and other.value in labels
        if not is_label and other.type not in (dtype, EMPTY):
            if function not in _BY_ORDER:
                return None
            order = " < ".join(labels[:12]) + " < …" * (len(labels) > 12)
            message = f"{describe(ordered)} has the order {order}, in which {describe(other)} has no place"
            raise ColumnTypeError(f"{message}; cast it to text to compare letters", search_word(other))
    return dtype


def as_category(operand: Expression, dtype: pl.Enum) -> Expression:
    if operand.type == dtype:
        return operand
    return Literal(dtype, operand.value if isinstance(operand, Literal) else None)
