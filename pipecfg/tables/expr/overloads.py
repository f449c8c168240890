"""Fits arguments to a function's signatures."""

from collections.abc import Sequence

import polars as pl

from pipecfg.errors import ColumnTypeError, UsageError
from pipecfg.tables.columns import BOOLEAN, DATE, EMPTY, FLOAT, INTEGER, MAX_DIGITS, TEXT, TIMESTAMP, type_name
from pipecfg.tables.expr.coercion import (
    coerce,
    is_text_literal,
    item_type,
    mismatch,
    name_of,
    shared_type,
    widened,
    word_in,
)
from pipecfg.tables.expr.literals import INTERVAL, fold_cast
from pipecfg.tables.expr.signatures import Signature, signatures_of
from pipecfg.tables.expr.tree import Expression, Literal, can_cast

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
_WANTED = {
    **dict.fromkeys(["float", "decimal", "N"], "a number"),
    **dict.fromkeys(["date", "timestamp", "moment"], "a date"),
    **dict.fromkeys(["text", "printable"], "text"),
    **dict.fromkeys(["[T]", "[printable]"], "a list"),
    "[N]": "a list of numbers",
    "integer": "an integer",
    "boolean": "a condition",
    "interval": "an interval",
}
_GENERIC = ("T", "N", "[T]", "[N]")


def check_count(function: str, count: int, typed: str) -> None:
    signatures = signatures_of(function)
    if not any(signature.takes(count) for signature in signatures):
        fewest, most = signatures[0].fewest, signatures[0].most
        allowed = f"at least {fewest}" if most is None else f"{fewest} to {most}" if most > fewest else f"{fewest}"
        raise UsageError(f"{typed} takes {allowed} argument{'' if (most or fewest) == 1 else 's'}, not {count}", typed)


def resolve(function: str, arguments: Sequence[Expression], typed: str) -> tuple[tuple[Expression, ...], pl.DataType]:
    """The arguments with their implicit casts, and the result's type. `typed` is the user's name for the function."""
    check_count(function, len(arguments), typed)
    candidates = [signature for signature in signatures_of(function) if signature.takes(len(arguments))]
    if arguments and arguments[0].type == EMPTY:  # which fits them all, so take one that asks for no constants
        candidates.sort(key=lambda signature: "!" in "".join(signature.parameters))
    for read_text in (False, True):
        for signature in candidates:
            kinds = signature.kinds(len(arguments))
            if all(_fits(kind, argument, read_text) for kind, argument in zip(kinds, arguments, strict=True)):
                return _apply(function, signature, arguments, typed)
    raise _misfit(candidates, arguments, typed)


def _fits(kind: str, argument: Expression, read_text: bool) -> bool:
    if read_text and isinstance(argument, Literal) and is_text_literal(argument) and not _holds(kind, TEXT):
        target = TIMESTAMP if kind == "moment" else _TYPES.get(kind)
        return target is not None and fold_cast(argument, target) is not None
    return _holds(kind, widened(argument.type))


def _holds(kind: str, dtype: pl.DataType) -> bool:
    if dtype == EMPTY or kind in ("any", "T"):
        return True
    if kind.startswith("["):
        return isinstance(dtype, pl.List) and _holds(kind[1:-1], item_type(dtype))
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


def _apply(
    function: str, signature: Signature, arguments: Sequence[Expression], typed: str
) -> tuple[tuple[Expression, ...], pl.DataType]:
    pairs = list(zip(signature.kinds(len(arguments)), arguments, strict=True))
    single = [argument for kind, argument in pairs if kind in ("T", "N")]
    shared = shared_type(single, [item_type(argument.type) for kind, argument in pairs if kind in ("[T]", "[N]")])
    if shared is None:
        raise mismatch(typed, [argument for kind, argument in pairs if kind in _GENERIC])
    if shared == EMPTY and any("N" in kind for kind, _ in pairs):
        shared = INTEGER
    fitted = tuple(coerce(argument, _target(kind, argument, shared)) for kind, argument in pairs)
    for place, (parameter, argument) in enumerate(zip(signature.parameters, fitted, strict=False), 1):
        if "!" in parameter and not (isinstance(argument, Literal) and argument.value is not None):
            raise UsageError(f"argument {place} of {typed} must be a constant, and not null", typed)
    match signature.result:
        case "decimal":
            return fitted, _decimal_result(function, fitted)
        case "same":
            return fitted, fitted[0].type
        case "T":
            return fitted, shared
        case "[T]":
            return fitted, pl.List(shared)
    return fitted, _TYPES[signature.result]


def _target(kind: str, argument: Expression, shared: pl.DataType) -> pl.DataType:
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
    """DuckDB's scale, with all the digits there are: a narrower type would cost a range check at each step."""
    scales = [argument.type.scale for argument in arguments if isinstance(argument.type, pl.Decimal)]
    scale = sum(scales) if function == "*" else max(scales)
    if function in ("round", "trunc", "floor", "ceil"):
        places = arguments[-1].value if len(arguments) > 1 and isinstance(arguments[-1], Literal) else 0
        scale = min(scale, max(places, 0)) if isinstance(places, int) else 0
    if scale > MAX_DIGITS:
        message = f"this product would have {scale} decimal places, and {MAX_DIGITS} is the most; round a factor"
        raise ColumnTypeError(message, word_in(*arguments))
    return pl.Decimal(MAX_DIGITS, scale)


def _misfit(candidates: Sequence[Signature], arguments: Sequence[Expression], typed: str) -> ColumnTypeError:
    """Blames the first argument that no signature takes, given the ones before it."""
    rows = [signature.kinds(len(arguments)) for signature in candidates]
    for place, argument in enumerate(arguments):
        fitting = [kinds for kinds in rows if _fits(kinds[place], argument, read_text=True)]
        if not fitting:
            break
        rows = fitting
    wanted = list(dict.fromkeys(_WANTED[kinds[place]] for kinds in rows))
    if "a number" in wanted:
        wanted = [each for each in wanted if each != "an integer"]
    if not typed.isidentifier() and len(arguments) == 2:
        told = " and ".join(f"{name_of(each)} is {type_name(each.type)}" for each in arguments)
        hint = "; text is joined with ||" if typed == "+" and argument.type == TEXT else ""
        return ColumnTypeError(f"{typed} needs {' or '.join(wanted)} here, but {told}{hint}", word_in(argument))
    told = f"{name_of(argument)} is {type_name(argument.type)}"
    return ColumnTypeError(f"{typed} needs {wanted[0]}, but {told}", word_in(argument) or typed)
