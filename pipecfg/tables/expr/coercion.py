"""Which types go together, and the casts that make them so."""

from collections.abc import Iterable, Sequence

import polars as pl

from pipecfg.errors import ColumnTypeError
from pipecfg.tables.columns import EMPTY, FLOAT, INTEGER, TEXT, common_type, type_name
from pipecfg.tables.expr.literals import INTERVAL, fold_cast
from pipecfg.tables.expr.tree import Aggregate, Call, Column, Expression, Literal, Window, walk


def widened(dtype: pl.DataType) -> pl.DataType:
    """The type in which values of `dtype` are worked on."""
    if dtype.is_integer():
        return INTEGER
    if dtype.is_float():
        return FLOAT
    if isinstance(dtype, pl.Categorical | pl.Enum):
        return TEXT
    if isinstance(dtype, pl.List | pl.Array):
        return pl.List(widened(item_type(dtype)))
    return INTERVAL if isinstance(dtype, pl.Duration) else dtype


def item_type(dtype: pl.DataType) -> pl.DataType:
    return dtype.inner if isinstance(dtype, pl.List | pl.Array) else EMPTY  # type: ignore[return-value]


def is_text_literal(expression: Expression) -> bool:
    """Text in quotes stands for whatever type its place asks for."""
    return isinstance(expression, Literal) and isinstance(expression.value, str)


def cast(expression: Expression, target: pl.DataType, function: str = "cast") -> Expression:
    if expression.type == target:
        return expression
    folded = fold_cast(expression, target) if isinstance(expression, Literal) else None
    return folded or Call(target, function, (expression,))


def coerce(expression: Expression, target: pl.DataType) -> Expression:
    """A cast that the user did not write. Text in quotes has to spell a value of that type."""
    result = cast(expression, target)
    if is_text_literal(expression) and not isinstance(result, Literal):
        like = ", such as '2024-01-31'" if isinstance(target, pl.Date | pl.Datetime) else ""
        raise ColumnTypeError(f"{name_of(expression)} is not a valid {type_name(target)}{like}", word_in(expression))
    return result


def shared_type(expressions: Sequence[Expression], others: Iterable[pl.DataType] = ()) -> pl.DataType | None:
    """The type that holds all the expressions, and values of the `others` types."""
    firm = dict.fromkeys([*(each.type for each in expressions if not is_text_literal(each)), *others])
    shared: pl.DataType | None = EMPTY
    for dtype in firm:
        shared = None if shared is None else common_type(shared, widened(dtype))
    return TEXT if shared == EMPTY and any(map(is_text_literal, expressions)) else shared


def unify(expressions: Sequence[Expression], what: str) -> list[Expression]:
    shared = shared_type(expressions)
    if shared is None:
        raise mismatch(what, expressions)
    return [coerce(expression, shared) for expression in expressions]


def mismatch(what: str, expressions: Sequence[Expression]) -> ColumnTypeError:
    firm = [each for each in expressions if each.type != EMPTY and not is_text_literal(each)] or expressions
    clash = [firm[0], next((each for each in firm if shared_type([firm[0], each]) is None), firm[-1])]
    told = " and ".join(f"{name_of(each)} is {type_name(each.type)}" for each in clash)
    cure = "put text in single quotes, or cast one" if any(each.type == TEXT for each in clash) else "cast one"
    return ColumnTypeError(f"{what} needs values of one type, but {told}; {cure}", word_in(*clash))


def name_of(expression: Expression) -> str:
    """What a message calls the expression."""
    match expression:
        case Column(name=name):
            return f"'{name}'"
        case Literal(value=tuple()):
            return "the list"
        case Literal(value=value):
            return f"'{value}'" if isinstance(value, str) else str(value).lower()
        case Window(function=function):
            return name_of(function)
        case Call(function=function) | Aggregate(function=function):
            return f"the result of {function}"
    return "the value"


def word_in(*expressions: Expression) -> str | None:
    """A word by which to find the expressions in the config."""
    parts = [part for expression in expressions for part in walk(expression)]
    names = (part.name for part in parts if isinstance(part, Column))
    return next(names, None) or next((str(part.value) for part in parts if isinstance(part, Literal)), None)
