"""Finds the common type of expressions, and adds the implicit casts to it."""

from collections.abc import Iterable, Sequence

import polars as pl

from pipecfg.errors import ColumnTypeError
from pipecfg.tables.columns import EMPTY, FLOAT, INTEGER, TEXT, common_type, type_name
from pipecfg.tables.expr.by_value import by_value
from pipecfg.tables.expr.literals import INTERVAL, fold_cast
from pipecfg.tables.expr.tree import AggregateCall, Call, Column, Expression, Literal, Window, walk
from pipecfg.tables.written import written_of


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
    return result


def common_supertype(expressions: Sequence[Expression], others: Iterable[pl.DataType] = ()) -> pl.DataType | None:
    """Return the type that holds all the expressions and the `others` types, or None."""
    dtypes = dict.fromkeys([*(each.type for each in expressions if not is_text_literal(each)), *others])
    shared: pl.DataType | None = EMPTY
    for dtype in dtypes:
        shared = None if shared is None else common_type(shared, widened_type(dtype))
    if shared == TEXT and len({id(written_of(each.type)) for each in expressions if each.type != EMPTY}) > 1:
        return TEXT  # which is not read by value, as only some of it would be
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
    typed = [each for each in expressions if each.type != EMPTY and not is_text_literal(each)] or expressions
    clash = typed[0], next((each for each in typed if common_supertype([typed[0], each]) is None), typed[-1])
    hint = "put text in single quotes, or cast one" if any(each.type == TEXT for each in clash) else "cast one"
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
    return " and ".join(f"{describe(each)} is {type_name(each.type)}" for each in expressions)


def search_word(*expressions: Expression) -> str | None:
    """Return a word by which an error can locate the expressions in the config."""
    parts = [part for expression in expressions for part in walk(expression)]
    names = (part.name for part in parts if isinstance(part, Column))
    return next(names, None) or next((str(part.value) for part in parts if isinstance(part, Literal)), None)
