"""Resolves overloads: picks the signature that a call's arguments match, and casts them to it."""

from collections.abc import Sequence

import polars as pl

from pipecfg.column import BOOLEAN, DATE, EMPTY, FLOAT, INTEGER, MAX_DIGITS, TEXT, TIMESTAMP
from pipecfg.errors import ColumnTypeError
from pipecfg.expressions.coercion import (
    as_category,
    by_value,
    coerce,
    common_supertype,
    describe_types,
    for_ordering,
    is_text_literal,
    item_type,
    search_word,
    shared_categories,
    type_mismatch,
    widened_type,
)
from pipecfg.expressions.literals import INTERVAL, fold_cast
from pipecfg.expressions.signatures import Signature, signatures_of
from pipecfg.expressions.tree import Expression, Literal, NoOverload, Unsupported, can_cast

_TYPES: dict[str, pl.DataType] = {
    "integer": INTEGER,
    "float": FLOAT,
    "text": TEXT,
    "printable": TEXT,
    "boolean": BOOLEAN,
    "date": DATE,
    "timestamp": TIMESTAMP,
    "interval": INTERVAL,
    "[text]": pl.List(TEXT),
    "[printable]": pl.List(TEXT),
}
_KIND_DESCRIPTIONS = {
    **dict.fromkeys(["float", "decimal", "N"], "a number"),
    **dict.fromkeys(["date", "timestamp", "moment"], "a date"),
    **dict.fromkeys(["text", "printable"], "text"),
    **dict.fromkeys(["[T]", "[printable]"], "a list"),
    "integer": "an integer",
    "boolean": "a condition",
    "interval": "an interval",
}
_GENERIC = ("T", "N", "[T]")
_ORDERING = ("<", "<=", ">", ">=", "greatest", "least", "min", "max", "quantile_disc", "arg_min", "arg_max")


def check_arity(function: str, count: int, display_name: str) -> None:
    signatures = signatures_of(function)
    if not any(signature.accepts_count(count) for signature in signatures):
        minimum, maximum = signatures[0].min_arguments, signatures[0].max_arguments
        allowed = (
            f"at least {minimum}"
            if maximum is None
            else f"{minimum} to {maximum}"
            if maximum > minimum
            else f"{minimum}"
        )
        raise Unsupported(
            f"{display_name} takes {allowed} argument{'' if (maximum or minimum) == 1 else 's'}, not {count}",
            display_name,
        )


def resolve_overload(
    function: str, arguments: Sequence[Expression], display_name: str
) -> tuple[tuple[Expression, ...], pl.DataType]:
    """Return the arguments with their implicit casts, and the result type. `display_name` is what the user wrote."""
    check_arity(function, len(arguments), display_name)
    if function in _ORDERING:
        carried = int(function.startswith("arg_"))
        arguments = [*arguments[:carried], *map(for_ordering, arguments[carried:])]
    try:
        return _resolve(function, arguments, display_name)
    except ColumnTypeError:
        kinds = [
            signature.kinds(len(arguments))
            for signature in signatures_of(function)
            if signature.accepts_count(len(arguments))
        ]
        stay_text = [all(row[index] in ("text", "printable") for row in kinds) for index in range(len(arguments))]
        values = [
            argument if stays else by_value(argument) for argument, stays in zip(arguments, stay_text, strict=True)
        ]
        return _resolve(function, values, display_name)


def _resolve(
    function: str, arguments: Sequence[Expression], display_name: str
) -> tuple[tuple[Expression, ...], pl.DataType]:
    candidates = [signature for signature in signatures_of(function) if signature.accepts_count(len(arguments))]
    if arguments and arguments[0].type == EMPTY:  # which fits them all, so take one that asks for no constants
        candidates.sort(key=lambda signature: "!" in "".join(signature.parameters))
    for parse_text in (False, True):
        for signature in candidates:
            kinds = signature.kinds(len(arguments))
            if all(
                _accepts_argument(kind, argument, parse_text) for kind, argument in zip(kinds, arguments, strict=True)
            ):
                return _coerce_arguments(function, signature, arguments, display_name)
    raise _no_overload_error(candidates, arguments, display_name)


def _accepts_argument(kind: str, argument: Expression, parse_text: bool) -> bool:
    if parse_text and isinstance(argument, Literal) and is_text_literal(argument) and not _accepts_type(kind, TEXT):
        target = TIMESTAMP if kind == "moment" else _TYPES.get(kind)
        return target is not None and fold_cast(argument, target) is not None
    return _accepts_type(kind, widened_type(argument.type))


def _accepts_type(kind: str, dtype: pl.DataType) -> bool:
    if dtype == EMPTY or kind in ("any", "T"):
        return True
    if kind.startswith("["):
        return isinstance(dtype, pl.List) and _accepts_type(kind[1:-1], item_type(dtype))
    match kind:
        case "float" | "N":
            return dtype.is_numeric()
        case "decimal":
            return dtype.is_integer() or dtype.is_decimal()
        case "timestamp" | "moment":
            return isinstance(dtype, pl.Date | pl.Datetime)
        case "printable":
            return can_cast(dtype, TEXT)
    return dtype == _TYPES[kind]


def _coerce_arguments(
    function: str, signature: Signature, arguments: Sequence[Expression], display_name: str
) -> tuple[tuple[Expression, ...], pl.DataType]:
    pairs = list(zip(signature.kinds(len(arguments)), arguments, strict=True))
    single = [argument for kind, argument in pairs if kind in ("T", "N")]
    has_lists = "[" in signature.result or any("[" in kind for kind, _ in pairs)
    if not has_lists and (categories := shared_categories(function, single)):
        pairs = [("any", as_category(value, categories)) if kind == "T" else (kind, value) for kind, value in pairs]
        shared: pl.DataType | None = categories
    else:
        shared = common_supertype(single, [item_type(argument.type) for kind, argument in pairs if kind == "[T]"])
    if shared is None:
        raise type_mismatch(display_name, [argument for kind, argument in pairs if kind in _GENERIC])
    if shared == EMPTY and any("N" in kind for kind, _ in pairs):
        shared = INTEGER
    coerced = tuple(coerce(argument, _target_type(kind, argument, shared)) for kind, argument in pairs)
    for index, (parameter, argument) in enumerate(zip(signature.parameters, coerced, strict=False), 1):
        if "!" in parameter and not (isinstance(argument, Literal) and argument.value is not None):
            raise Unsupported(f"argument {index} of {display_name} must be a constant, and not null", display_name)
    match signature.result:
        case "decimal":
            return coerced, _decimal_result(function, coerced)
        case "same":
            return coerced, coerced[0].type
        case "T":
            return coerced, shared
        case "[T]":
            return coerced, pl.List(shared)
    return coerced, _TYPES[signature.result]


def _target_type(kind: str, argument: Expression, shared: pl.DataType) -> pl.DataType:
    if kind in _GENERIC:
        return pl.List(shared) if kind.startswith("[") else shared
    if kind == "any":
        return argument.type
    if kind == "decimal":
        return argument.type if argument.type.is_decimal() else pl.Decimal(MAX_DIGITS, 0)
    if kind == "moment":
        return DATE if argument.type == DATE else TIMESTAMP
    return _TYPES[kind]


def _decimal_result(function: str, arguments: Sequence[Expression]) -> pl.DataType:
    """Return DuckDB's scale at full precision: a narrower type would cost a range check at each step."""
    scales = [argument.type.scale for argument in arguments if isinstance(argument.type, pl.Decimal)]
    scale = sum(scales) if function == "*" else max(scales)
    if function in ("round", "trunc", "floor", "ceil"):
        places = arguments[-1].value if len(arguments) > 1 and isinstance(arguments[-1], Literal) else 0
        scale = min(scale, max(places, 0)) if isinstance(places, int) else 0
    if scale > MAX_DIGITS:
        message = f"this product would have {scale} decimal places, and {MAX_DIGITS} is the most; round a factor"
        raise ColumnTypeError(message, search_word(*arguments))
    return pl.Decimal(MAX_DIGITS, scale)


def _no_overload_error(
    candidates: Sequence[Signature], arguments: Sequence[Expression], display_name: str
) -> NoOverload:
    """Build the error for the first argument that no signature accepts after the ones before it."""
    rows = [signature.kinds(len(arguments)) for signature in candidates]
    for index, argument in enumerate(arguments):
        matching = [kinds for kinds in rows if _accepts_argument(kinds[index], argument, parse_text=True)]
        if not matching:
            break
        rows = matching
    expected = list(dict.fromkeys(_KIND_DESCRIPTIONS[kinds[index]] for kinds in rows))
    if "a number" in expected:
        expected = [item for item in expected if item != "an integer"]
    if not display_name.isidentifier() and len(arguments) == 2:
        detail = describe_types(*arguments)
        hint = "; text is joined with ||" if display_name == "+" and argument.type == TEXT else ""
        return NoOverload(
            f"{display_name} needs {' or '.join(expected)} here, but {detail}{hint}", search_word(argument)
        )
    is_scalar = argument.type.is_numeric() or argument.type.is_temporal()
    hint = "; put ::text after it" if expected[0] == "text" and is_scalar else ""
    message = f"{display_name} needs {expected[0]}, but {describe_types(argument)}{hint}"
    return NoOverload(message, search_word(argument) or display_name)
