"""Finds the common type of expressions and adds the implicit casts to it, also for text that is read by its value."""

import re
from collections.abc import Sequence

import polars as pl

from pipecfg.column import (
    EMPTY,
    FLOAT,
    INTEGER,
    TEXT,
    Reading,
    common_type,
    mixed_type,
    reading_of,
    type_name,
    with_constants,
    written_of,
)
from pipecfg.errors import ColumnTypeError, UsageError
from pipecfg.expressions.literals import INTERVAL, fold_cast
from pipecfg.expressions.tree import AggregateCall, Call, Column, Expression, Literal, Window, can_cast, walk

_NANOSECONDS = pl.Duration("ns")  # which is picked and compared as it is
_BY_ORDER = ("<", "<=", ">", ">=", "greatest", "least")


def widened_type(dtype: pl.DataType) -> pl.DataType:
    """Return the type in which values of `dtype` are computed, such as Int64 for every integer."""
    if dtype.is_integer():
        return INTEGER
    if dtype.is_float():
        return FLOAT
    if isinstance(dtype, pl.Categorical | pl.Enum):
        return TEXT
    if isinstance(dtype, pl.List | pl.Array):
        return pl.List(widened_type(item_type(dtype)))
    return INTERVAL if isinstance(dtype, pl.Duration) else dtype


def item_type(dtype: pl.DataType) -> pl.DataType:
    return dtype.inner if isinstance(dtype, pl.List | pl.Array) else EMPTY  # type: ignore[return-value]


def is_text_literal(expression: Expression) -> bool:
    """Return whether this is quoted text, which takes whatever type its context needs."""
    return isinstance(expression, Literal) and isinstance(expression.value, str)


def cast(expression: Expression, target: pl.DataType, function: str = "cast") -> Expression:
    if expression.type == target:
        return expression
    folded = fold_cast(expression, target) if isinstance(expression, Literal) else None
    return folded or Call(target, function, (expression,))


def coerce(expression: Expression, target: pl.DataType) -> Expression:
    """Add an implicit cast. Quoted text must be a valid value of the target type."""
    result = cast(expression, target)
    if is_text_literal(expression) and not isinstance(result, Literal):
        like = ", such as '2024-01-31'" if isinstance(target, pl.Date | pl.Datetime) else ""
        raise ColumnTypeError(
            f"{describe(expression)} is not a valid {type_name(target)}{like}", search_word(expression)
        )
    text = expression.value if isinstance(expression, Literal) and getattr(target, "time_unit", "") == "ns" else None
    if isinstance(text, str) and (digits := re.search(r"\.\d{6}(\d{1,3})", text)):  # a constant has only microseconds
        return Call(target, "+", (result, Literal(INTEGER, int(digits[1].ljust(3, "0")))))
    return result


def common_supertype(expressions: Sequence[Expression], others: Sequence[pl.DataType] = ()) -> pl.DataType | None:
    """Return the type that holds all the expressions and the `others` types, or None."""
    dtypes = dict.fromkeys([*(value.type for value in expressions if not is_text_literal(value)), *others])
    shared: pl.DataType | None = EMPTY
    for dtype in dtypes:
        shared = (
            None if shared is None else common_type(shared, dtype if dtype == _NANOSECONDS else widened_type(dtype))
        )
    if shared is not None and (shared == TEXT or shared.is_nested()):
        given = (*(value.type for value in expressions if not is_text_literal(value)), *others)
        constants = [str(value.value) for value in expressions if isinstance(value, Literal) and is_text_literal(value)]
        types = [widened_type(dtype) for dtype in given if dtype != EMPTY]
        if all(dtype == shared for dtype in types):
            return with_constants(mixed_type(types), constants)
    return TEXT if shared == EMPTY and any(map(is_text_literal, expressions)) else shared


def unify(expressions: Sequence[Expression], what: str) -> list[Expression]:
    """Cast the expressions to their common type. `what` names the operation in the error."""
    if common_supertype(expressions) is None:
        expressions = [by_value(expression) for expression in expressions]
    shared = common_supertype(expressions)
    if shared is None:
        raise type_mismatch(what, expressions)
    return [coerce(expression, shared) for expression in expressions]


def type_mismatch(what: str, expressions: Sequence[Expression]) -> ColumnTypeError:
    typed = [value for value in expressions if value.type != EMPTY and not is_text_literal(value)] or expressions
    clash = typed[0], next((operand for operand in typed if common_supertype([typed[0], operand]) is None), typed[-1])
    hint = "put text in single quotes, or cast one" if any(operand.type == TEXT for operand in clash) else "cast one"
    message = f"{what} needs values of one type, but {describe_types(*clash)}; {hint}"
    return ColumnTypeError(message, search_word(*clash))


def describe(expression: Expression) -> str:
    """Return the words for the expression in an error message."""
    match expression:
        case Column(name=name):
            return f"'{name}'"
        case Literal(value=tuple()):
            return "the list"
        case Literal(value=value):
            return f"'{value}'" if isinstance(value, str) else str(value).lower()
        case Call(function="read_text", arguments=(text, *_)):
            return describe(text)
        case Window(function=function):
            return describe(function)
        case Call(function=function) | AggregateCall(function=function):
            return f"the result of {function}"
    return "the value"


def describe_types(*expressions: Expression) -> str:
    """Return words such as "'a' is text and 'b' is integer" for an error message."""
    return " and ".join(f"{describe(operand)} is {type_name(operand.type)}" for operand in expressions)


def search_word(*expressions: Expression) -> str | None:
    """Return a word by which an error can locate the expressions in the config."""
    parts = [part for expression in expressions for part in walk(expression)]
    names = (part.name for part in parts if isinstance(part, Column))
    return next(names, None) or next((str(part.value) for part in parts if isinstance(part, Literal)), None)


def by_value(expression: Expression) -> Expression:
    """Return the values that the text spells. Any other expression, and text with odd cells, is returned as it is."""
    reading = reading_of(expression.type)
    if reading is None or reading.odd_cell:
        return expression
    return read_as(expression, reading.dtype, reading)


def for_ordering(expression: Expression) -> Expression:
    """As `by_value`, but refuse to let a few odd cells make an order alphabetical."""
    reading = reading_of(expression.type)
    if reading and reading.odd_cell:
        advice = "list such cells under `nulls` in `read`, or make the column text under `types` to order it as text"
        raise UsageError(f"this order would be alphabetical: {reading.odd_cell}; {advice}")
    return by_value(expression)


def for_cast(expression: Expression, target: pl.DataType, function: str) -> Expression:
    """Return what a cast starts from. A cast to the column's own type confirms it, so its spelling no longer counts."""
    if written_of(expression.type) is None:
        return expression
    if expression.type == target:
        return Call(target.base_type()(), "cast", (expression,))
    if function == "exact_cast" or not (target.is_numeric() or target.is_temporal()):
        return expression
    value = by_value(expression)
    return value if can_cast(value.type, target) else expression


def read_as(text: Expression, target: pl.DataType, reading: Reading, function: str = "read_text") -> Expression:
    """Return the text as `types` would read it. Where it does not fit, that fails; `try_read_text` gives null."""
    if reading.doubt:
        raise UsageError(reading.doubt)
    return Call(target, function, (text, Literal(TEXT, reading.convention), Literal(TEXT, reading.unit)))


def shared_categories(function: str, operands: Sequence[Expression]) -> pl.Enum | None:
    """Return the ordered categories that all the operands are of, or None if they are to be taken as text."""
    ordered = next((operand for operand in operands if isinstance(operand.type, pl.Enum)), None)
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
