"""The sqlglot nodes that an expression may hold, and what each becomes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import polars as pl
from sqlglot import exp

from pipecfg.errors import UsageError
from pipecfg.sql.grouping import bind_aggregate_call, bind_window, modifiers_of
from pipecfg.sql.parse import arguments_of, function_name, value_of
from pipecfg.sql.scope import Scope, field_of
from pipecfg.tables.columns import BOOLEAN, DATE, FLOAT, INTEGER, TEXT, TIMESTAMP, parse_type
from pipecfg.tables.expr.coercion import coerce, is_text_literal, widened
from pipecfg.tables.expr.constants import UNITS, date_part
from pipecfg.tables.expr.functions import call, case, explicit_cast, is_in
from pipecfg.tables.expr.intervals import read_interval
from pipecfg.tables.expr.literals import NULL, UTC_TIMESTAMP, given, literal, number
from pipecfg.tables.expr.signatures import AGGREGATES, WINDOWS
from pipecfg.tables.expr.tree import Call, Expression, Literal

_CHAINED: dict[type[exp.Expr], str] = {
    exp.Add: "+",
    exp.Sub: "-",
    exp.Mul: "*",
    exp.Div: "/",
    exp.IntDiv: "//",
    exp.Mod: "%",
    exp.DPipe: "||",
    exp.And: "and",
    exp.Or: "or",
}
_LONG_CHAIN = 16

# The function, and the node's keys that hold its arguments.
_CALLS: dict[type[exp.Expr], str] = {
    exp.EQ: "= this expression",
    exp.NEQ: "<> this expression",
    exp.LT: "< this expression",
    exp.LTE: "<= this expression",
    exp.GT: "> this expression",
    exp.GTE: ">= this expression",
    exp.NullSafeEQ: "is_not_distinct this expression",
    exp.Not: "not this",
    exp.Pow: "pow this expression",
    exp.RegexpLike: "regexp_matches this expression",
    exp.RegexpFullMatch: "regexp_full_match this expression",
    exp.StartsWith: "starts_with this expression",
    exp.Substring: "substr this start length",
    exp.StrPosition: "strpos this substr",
    exp.CurrentDate: "today",
    exp.CurrentTimestamp: "now",
}
_TYPES: dict[str, pl.DataType] = {
    **dict.fromkeys(["TINYINT", "SMALLINT", "INT", "BIGINT"], INTEGER),
    **dict.fromkeys(["FLOAT", "DOUBLE"], FLOAT),
    **dict.fromkeys(["TIMESTAMP", "TIMESTAMPNTZ", "DATETIME"], TIMESTAMP),
    "TIMESTAMPTZ": UTC_TIMESTAMP,
    "TEXT": TEXT,
    "BOOLEAN": BOOLEAN,
    "DATE": DATE,
}


def bind_node(node: exp.Expr, scope: Scope) -> Expression:
    if (nested := scope.subquery(node)) is not None:
        return nested
    if type(node) in _CHAINED:
        return _chain(node, scope)
    if type(node) in _CALLS:
        function, *keys = _CALLS[type(node)].split()
        if any(isinstance(value, exp.Expr) for key, value in node.args.items() if key not in keys):
            raise _unsupported(node)
        return call(function, *(bind_node(node.args[key], scope) for key in keys if node.args.get(key)))
    if type(node) not in _BINDERS:
        raise _unsupported(node)
    return _BINDERS[type(node)](node, scope)


def _unsupported(node: exp.Expr) -> UsageError:
    text = node.sql("duckdb")
    return UsageError(f"not supported in an expression: {text}", text)


def _chain(node: exp.Expr, scope: Scope) -> Expression:
    """`a + b + c …` leans left and can be hundreds deep, so it is walked in a loop and comes out flat."""
    links = []
    while type(node) in _CHAINED:
        links.append((_CHAINED[type(node)], node.expression))
        node = node.this
    result = bind_node(node, scope)
    for place, (function, operand) in enumerate(reversed(links)):
        right = bind_node(operand, scope)
        is_long = place >= _LONG_CHAIN and result.type.is_numeric() and right.type.is_numeric()
        if is_long and function == "-":
            function, right = "+", call("negate", right)
        result = call(function, result, right)
        if function in ("and", "or", "||") or (is_long and function in ("+", "*")):
            result = _flattened(result)
    return result


def _flattened(link: Expression) -> Expression:
    match link:
        case Call(arguments=(Call() as left, right)) if (left.function, left.type) == (link.function, link.type):
            return replace(link, arguments=(*left.arguments, right))
    return link


def _column(node: exp.Column, scope: Scope) -> Expression:
    parts = [node.args[key] for key in ("catalog", "db", "table", "this") if node.args.get(key)]
    if not all(isinstance(part, exp.Identifier) for part in parts):
        raise _unsupported(node)
    return scope.find([part.name for part in parts], quoted=len(parts) == 1 and parts[0].quoted)


def _dot(node: exp.Dot, scope: Scope) -> Expression:
    if isinstance(node.expression, exp.Anonymous):
        name = node.expression.name
        raise UsageError(f"a function takes its value in brackets: write {name}(x), not x.{name}()", name)
    if not isinstance(node.expression, exp.Identifier):
        raise _unsupported(node)
    return field_of(bind_node(node.this, scope), node.expression.name)


def _value(value: object) -> Expression:
    return call("list_value", *map(_value, value), typed="a list") if isinstance(value, list | tuple) else given(value)


def _negative(node: exp.Neg, scope: Scope) -> Expression:
    if isinstance(node.this, exp.Literal) and not node.this.is_string:
        return number(f"-{node.this.name}")
    return call("negate", bind_node(node.this, scope), typed="-")


def _function(node: exp.Anonymous, scope: Scope) -> Expression:
    function = function_name(node)
    if function in AGGREGATES:
        return bind_aggregate_call(node, scope, bind_node)
    if function in WINDOWS:
        raise UsageError(f"{node.name} needs a window, such as {node.name}(…) over (order by …)", node.name)
    if modifiers_of(node):
        raise UsageError(f"{node.name} is no aggregate, so it takes no DISTINCT, ORDER BY or IGNORE NULLS", node.name)
    return call(function, *(bind_node(argument, scope) for argument in arguments_of(node)), typed=node.name)


def _is(node: exp.Is, scope: Scope) -> Expression:
    value = bind_node(node.this, scope)
    if isinstance(node.expression, exp.Null):
        return _negated(node, call("is_null", value))
    if not isinstance(node.expression, exp.Boolean | exp.Placeholder):
        raise _unsupported(node)
    return _negated(node, call("is_not_distinct", value, bind_node(node.expression, scope), typed="is"))


def _negated(node: exp.Expr, test: Expression) -> Expression:
    return call("not", test) if node.args.get("negate") else test


def _between(node: exp.Between, scope: Scope) -> Expression:
    if node.args.get("symmetric"):
        raise _unsupported(node)
    value, low, high = (bind_node(node.args[key], scope) for key in ("this", "low", "high"))
    return call("and", call(">=", value, low, typed="between"), call("<=", value, high, typed="between"))


def _in(node: exp.In, scope: Scope) -> Expression:
    if node.args.get("query") or node.args.get("unnest"):
        raise _unsupported(node)
    value, unbracketed = bind_node(node.this, scope), node.args.get("field")
    if unbracketed and not isinstance(unbracketed, exp.Placeholder):
        return call("contains", bind_node(unbracketed, scope), value, typed="in")
    options: list[Expression] = []
    for option in [unbracketed] if unbracketed else node.expressions:
        values = value_of(option) if isinstance(option, exp.Placeholder) else None
        options += map(_value, values) if isinstance(values, list | tuple) else [bind_node(option, scope)]
    return is_in(value, options)


def _like(node: exp.Expr, scope: Scope) -> Expression:
    escape = [node.expression] if isinstance(node, exp.Escape) else []
    node = node.this if escape else node
    if not isinstance(node, exp.Like | exp.ILike):
        raise _unsupported(node)
    return _negated(node, call(node.key, *(bind_node(each, scope) for each in (node.this, node.expression, *escape))))


def _case(node: exp.Case, scope: Scope) -> Expression:
    conditions = [bind_node(branch.this, scope) for branch in node.args["ifs"]]
    if node.this:
        subject = bind_node(node.this, scope)
        conditions = [call("=", subject, option, typed="case") for option in conditions]
    results = [*(branch.args["true"] for branch in node.args["ifs"]), node.args.get("default") or exp.Null()]
    return case(conditions, [bind_node(result, scope) for result in results])


def _if(node: exp.If, scope: Scope) -> Expression:
    if not node.args.get("false"):
        raise UsageError("if takes 3 arguments: a condition, and a value for either outcome", "if")
    return case([bind_node(node.this, scope)], [bind_node(node.args[key], scope) for key in ("true", "false")], "if")


def _cast(node: exp.Cast, scope: Scope) -> Expression:
    if node.args.get("format") or node.args.get("default"):
        raise _unsupported(node)
    value = bind_node(node.this, scope)
    if node.to.is_type("interval") and isinstance(value, Literal) and isinstance(value.value, str):
        return read_interval(value.value)
    return explicit_cast(value, _type(node.to), "try_cast" if isinstance(node, exp.TryCast) else "cast")


def _type(node: exp.Expr) -> pl.DataType:
    name = getattr(node.this, "name", "")
    if name == "ARRAY" and node.expressions and not node.args.get("values"):
        return pl.List(_type(node.expressions[0]))
    if name == "DECIMAL":
        precision, scale, *_ = [*(digits.name for digits in node.expressions), "0"]
        return parse_type(f"decimal({precision},{scale})")
    return _TYPES[name] if name in _TYPES and not node.expressions else parse_type(node.sql("duckdb").lower())


def _interval(node: exp.Interval, scope: Scope) -> Expression:
    count, unit = bind_node(node.this, scope), node.text("unit")
    if isinstance(count, Literal) and is_text_literal(count) and not unit:
        return read_interval(str(count.value))
    if not unit:
        raise UsageError("an interval needs a unit, as in: interval 3 day", "interval")
    count = coerce(count, INTEGER) if is_text_literal(count) else count
    return call(f"to_{date_part(unit, UNITS)}s", count, typed="interval")


def _trim(node: exp.Trim, scope: Scope) -> Expression:
    function = {"LEADING": "ltrim", "TRAILING": "rtrim"}.get(str(node.args.get("position")).upper(), "trim")
    return call(function, *(bind_node(each, scope) for each in (node.this, node.expression) if each))


def _bracket(node: exp.Bracket, scope: Scope) -> Expression:
    if len(node.expressions) != 1 or node.expressions[0].args.get("step"):
        raise _unsupported(node)
    value, index = bind_node(node.this, scope), node.expressions[0]
    if isinstance(index, exp.Slice):
        ends = zip((index.this, index.expression), (1, -1), strict=True)
        first, last = (bind_node(end, scope) if end else literal(default) for end, default in ends)
        return call("list_slice", value, first, last, typed="slicing")
    key = bind_node(index, scope)
    if isinstance(key, Literal) and isinstance(key.value, str):
        return field_of(value, key.value)
    if widened(value.type) == TEXT:
        return call("substr", value, key, literal(1), typed="indexing")
    return call("list_extract", value, key, typed="indexing")


def _distinct_from(node: exp.NullSafeNEQ, scope: Scope) -> Expression:
    sides = (bind_node(side, scope) for side in (node.this, node.expression))
    return call("not", call("is_not_distinct", *sides, typed="is distinct from"))


_BINDERS: dict[type[exp.Expr], Callable[[Any, Scope], Expression]] = {
    exp.Column: _column,
    exp.Dot: _dot,
    exp.Paren: lambda node, scope: bind_node(node.this, scope),
    exp.Null: lambda node, scope: NULL,
    exp.Boolean: lambda node, scope: literal(node.this),
    exp.Literal: lambda node, scope: literal(node.this) if node.is_string else number(node.this),
    exp.ByteString: lambda node, scope: literal(node.this),  # e'a\tb'
    exp.RawString: lambda node, scope: literal(node.this),  # $$it's$$
    exp.Placeholder: lambda node, scope: _value(value_of(node)),
    exp.Array: lambda node, scope: call(
        "list_value", *(bind_node(item, scope) for item in node.expressions), typed="a list"
    ),
    exp.Neg: _negative,
    exp.Anonymous: _function,
    exp.Filter: lambda node, scope: bind_aggregate_call(node, scope, bind_node),
    exp.WithinGroup: lambda node, scope: bind_aggregate_call(node, scope, bind_node),
    exp.Window: lambda node, scope: bind_window(node, scope, bind_node),
    exp.Is: _is,
    exp.NullSafeNEQ: _distinct_from,
    exp.Between: _between,
    exp.In: _in,
    exp.Like: _like,
    exp.ILike: _like,
    exp.Escape: _like,
    exp.Case: _case,
    exp.If: _if,
    exp.Cast: _cast,
    exp.TryCast: _cast,
    exp.Interval: _interval,
    exp.Extract: lambda node, scope: call(date_part(node.name), bind_node(node.expression, scope)),
    exp.Trim: _trim,
    exp.Bracket: _bracket,
}
