"""Binds a parsed SQL expression: resolves its column names and builds the typed expression tree."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from typing import Any

import polars as pl
from sqlglot import exp

from pipecfg.column import BOOLEAN, DATE, FLOAT, INTEGER, TEXT, TIMESTAMP, TIMESTAMPTZ, Columns, parse_type
from pipecfg.errors import UsageError
from pipecfg.expressions.coercion import coerce, is_text_literal, widened_type
from pipecfg.expressions.functions import as_condition, call, case, explicit_cast, is_in
from pipecfg.expressions.intervals import has_months, parse_interval
from pipecfg.expressions.literals import INTERVAL, NULL, UNITS, date_part, literal, parameter, parse_number
from pipecfg.expressions.signatures import AGGREGATES, FUNCTION_NAMES, WINDOWS
from pipecfg.expressions.tree import Call, Expression, Literal, UnknownSyntax, Unsupported, children
from pipecfg.protocols import Sql
from pipecfg.sql.aggregates import bind_aggregate_call, bind_window, call_modifiers
from pipecfg.sql.fallback import delegate, stands_in, with_duckdb_digits
from pipecfg.sql.parse import TOO_DEEP, call_arguments, function_name, parameter_value, parse, unsupported
from pipecfg.sql.scope import Scope, float_unless_asked, struct_field

MAX_DEPTH = 100  # engines, hashing and comparing all recurse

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
_MONTHS = "an interval of months or years can only be added to a date, or taken from one"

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
    "TIMESTAMPTZ": TIMESTAMPTZ,
    "TEXT": TEXT,
    "BOOLEAN": BOOLEAN,
    "DATE": DATE,
}


def bind(sql: Sql, columns: Columns) -> Expression:
    """Bind an expression that has one value for each row."""
    return bind_parsed(_parse_for(sql, columns), Scope(columns))


def bind_condition(sql: Sql, columns: Columns) -> Expression:
    """Bind an expression that must be true or false for each row."""
    return as_condition(bind(sql, columns), "this step")


def bind_aggregate(sql: Sql, columns: Columns, keys: Sequence[str], aliases: Mapping[str, Expression]) -> Expression:
    """Bind an expression over groups. It may use aggregates, `keys`, constants and the `aliases` above it."""
    return bind_parsed(_parse_for(sql, columns, aliases), Scope(columns, tuple(keys), aliases))


def _parse_for(sql: Sql, *tables: Container[str]) -> exp.Expr:
    refuse_unquoted_names(whole := parse(sql), *tables)
    return whole


def refuse_unquoted_names(whole: exp.Expr, *tables: Container[str]) -> None:
    """Refuse an expression such as `2025 - 2024`, by itself or in a query, where those numbers name columns."""

    def numbers_in(node: exp.Expr) -> list[str]:
        numbers = (number for number in node.find_all(exp.Literal) if number.is_number)
        return [number.name for number in numbers if not number.find_ancestor(exp.Interval, exp.DataType)]

    if not (columns := {number for number in numbers_in(whole) if any(number in names for names in tables)}):
        return
    is_query = isinstance(whole, exp.Query)
    parts = whole.find_all(exp.Binary, exp.Sum, exp.Avg, exp.Min, exp.Max)
    for part in parts if is_query else (whole, *parts):
        numbers = numbers_in(part)
        if part.find(exp.Column) or (is_query and (part.find(exp.Star) or {*numbers} == {"1"})):  # as in `1 = 1`
            continue
        # Beside a column, only some such numbers are likely to be a constant, as in `price * (1 + 0.19)`.
        named = [number for number in numbers if number in columns]
        if named and (part is whole or isinstance(part, exp.Predicate) or named == numbers):
            name, quoted = named[0], "" if is_query else ", with the whole expression in single quotes"
            raise UsageError(
                f'SQL reads {name} as a number, but a column has that name. Write "{name}" for the column{quoted}, '
                f"or ${{{name}}} for the number",
                name,
            )


def bind_parsed(node: exp.Expr, scope: Scope) -> Expression:
    """Bind a whole expression, and reject it if it is too deep or is a bare interval of months."""
    try:
        expression = _bind_or_delegate(node, scope)
        if expression.type != INTERVAL and has_months(expression):
            expression = delegate(node, scope, _bind_or_delegate, UnknownSyntax(_MONTHS), whole=True)
    except RecursionError:
        raise UsageError(TOO_DEEP) from None
    level = [expression]
    for _ in range(MAX_DEPTH):
        if not (level := list({id(child): child for part in level for child in children(part)}.values())):
            break
    if level:
        raise UsageError(TOO_DEEP)
    if has_months(expression):
        raise Unsupported(_MONTHS, "interval")
    if stands_in(expression) and expression.type.base_type() in (pl.String, pl.List, pl.Struct) and _is_inner(node):
        raise UnknownSyntax("only DuckDB can hand JSON or a map from one part of a query to the next")
    return expression if scope.keeps_decimals else float_unless_asked(expression, node, scope.aliases.values())


def _is_inner(node: exp.Expr) -> bool:
    select = node.parent_select
    return select is not None and select.find_ancestor(exp.CTE, exp.Subquery) is not None


def bind_node(node: exp.Expr, scope: Scope) -> Expression:
    """Bind an operand. If only DuckDB has its type, then DuckDB must compute the operation too."""
    if stands_in(expression := _bind_or_delegate(node, scope)):
        raise UnknownSyntax(f"only DuckDB can calculate with {node.key}")
    return expression


def _bind_or_delegate(node: exp.Expr, scope: Scope) -> Expression:
    """Bind the node here or, failing that, for DuckDB. Both ways need its operands, so each is bound only once."""
    if id(node) not in scope.bound:
        try:
            try:
                value = _bind_here(node, scope)
                result: Expression | UsageError = with_duckdb_digits(node, value, scope, _bind_or_delegate)
            except Unsupported as cause:
                result = delegate(node, scope, _bind_or_delegate, cause)
        except UsageError as error:
            result = error
        scope.bound[id(node)] = node, result
    if isinstance(result := scope.bound[id(node)][1], UsageError):
        raise result
    return result


def _bind_here(node: exp.Expr, scope: Scope) -> Expression:
    if (nested := scope.subquery(node)) is not None:
        return nested
    if type(node) in _CHAINED:
        return _operator_chain(node, scope)
    if type(node) in _CALLS:
        function, *keys = _CALLS[type(node)].split()
        if any(isinstance(value, exp.Expr) for key, value in node.args.items() if key not in keys):
            raise unsupported(node)
        return call(function, *(bind_node(node.args[key], scope) for key in keys if node.args.get(key)))
    if type(node) not in _BINDERS:
        raise unsupported(node)
    return _BINDERS[type(node)](node, scope)


def _operator_chain(node: exp.Expr, scope: Scope) -> Expression:
    """Bind `a + b + c …` in a loop and flatten it, since such a chain can be hundreds of levels deep."""
    links = []
    while type(node) in _CHAINED:
        links.append((_CHAINED[type(node)], node.expression))
        node = node.this
    result = bind_node(node, scope)
    for index, (function, operand) in enumerate(reversed(links)):
        right = bind_node(operand, scope)
        is_long = index >= _LONG_CHAIN and result.type.is_numeric() and right.type.is_numeric()
        if is_long and function == "-":
            function, right = "+", call("negate", right)
        result = call(function, result, right)
        if function in ("and", "or", "||") or (is_long and function in ("+", "*")):
            result = _flatten(result)
    return result


def _flatten(link: Expression) -> Expression:
    match link:
        case Call(arguments=(Call() as left, right)) if (left.function, left.type) == (link.function, link.type):
            return replace(link, arguments=(*left.arguments, right))
    return link


def _column(node: exp.Column, scope: Scope) -> Expression:
    parts = [node.args[key] for key in ("catalog", "db", "table", "this") if node.args.get(key)]
    if not all(isinstance(part, exp.Identifier) for part in parts):
        raise unsupported(node)
    return scope.find([part.name for part in parts], quoted=len(parts) == 1 and parts[0].quoted)


def _dot(node: exp.Dot, scope: Scope) -> Expression:
    if not isinstance(node.expression, exp.Identifier):
        raise unsupported(node)
    return struct_field(bind_node(node.this, scope), node.expression.name)


def _parameter(value: object) -> Expression:
    return (
        call("list_value", *map(_parameter, value), display_name="a list")
        if isinstance(value, list | tuple)
        else parameter(value)
    )


def _negative(node: exp.Neg, scope: Scope) -> Expression:
    if isinstance(node.this, exp.Literal) and not node.this.is_string:
        return parse_number(f"-{node.this.name}")
    return call("negate", bind_node(node.this, scope), display_name="-")


def _function_call(node: exp.Anonymous, scope: Scope) -> Expression:
    if node.name.lower() not in FUNCTION_NAMES:
        raise unsupported(node)
    function = function_name(node)
    if function in AGGREGATES:
        return bind_aggregate_call(node, scope, bind_node)
    if function in WINDOWS:
        raise UsageError(f"{node.name} needs a window, such as {node.name}(…) over (order by …)", node.name)
    if call_modifiers(node):
        raise UsageError(f"{node.name} is no aggregate, so it takes no DISTINCT, ORDER BY or IGNORE NULLS", node.name)
    return call(function, *(bind_node(argument, scope) for argument in call_arguments(node)), display_name=node.name)


def _is(node: exp.Is, scope: Scope) -> Expression:
    value = bind_node(node.this, scope)
    if isinstance(node.expression, exp.Null):
        return _negate_if_marked(node, call("is_null", value))
    if not isinstance(node.expression, exp.Boolean | exp.Placeholder):
        raise unsupported(node)
    return _negate_if_marked(node, call("is_not_distinct", value, bind_node(node.expression, scope), display_name="is"))


def _negate_if_marked(node: exp.Expr, test: Expression) -> Expression:
    return call("not", test) if node.args.get("negate") else test


def _between(node: exp.Between, scope: Scope) -> Expression:
    if node.args.get("symmetric"):
        raise unsupported(node)
    value, low, high = (bind_node(node.args[key], scope) for key in ("this", "low", "high"))
    return call("and", call(">=", value, low, display_name="between"), call("<=", value, high, display_name="between"))


def _in(node: exp.In, scope: Scope) -> Expression:
    if node.args.get("query") or node.args.get("unnest"):
        raise unsupported(node)
    value, unbracketed = bind_node(node.this, scope), node.args.get("field")
    if unbracketed and not isinstance(unbracketed, exp.Placeholder):
        return call("contains", bind_node(unbracketed, scope), value, display_name="in")
    options: list[Expression] = []
    for option in [unbracketed] if unbracketed else node.expressions:
        values = parameter_value(option) if isinstance(option, exp.Placeholder) else None
        options += map(_parameter, values) if isinstance(values, list | tuple) else [bind_node(option, scope)]
    return is_in(value, options)


def _like(node: exp.Expr, scope: Scope) -> Expression:
    escape = [node.expression] if isinstance(node, exp.Escape) else []
    node = node.this if escape else node
    if not isinstance(node, exp.Like | exp.ILike):
        raise unsupported(node)
    return _negate_if_marked(
        node, call(node.key, *(bind_node(operand, scope) for operand in (node.this, node.expression, *escape)))
    )


def _case(node: exp.Case, scope: Scope) -> Expression:
    conditions = [bind_node(branch.this, scope) for branch in node.args["ifs"]]
    if node.this:
        subject = bind_node(node.this, scope)
        conditions = [call("=", subject, option, display_name="case") for option in conditions]
    results = [*(branch.args["true"] for branch in node.args["ifs"]), node.args.get("default") or exp.Null()]
    return case(conditions, [bind_node(result, scope) for result in results])


def _if(node: exp.If, scope: Scope) -> Expression:
    if not node.args.get("false"):
        raise UsageError("if takes 3 arguments: a condition, and a value for either outcome", "if")
    return case([bind_node(node.this, scope)], [bind_node(node.args[key], scope) for key in ("true", "false")], "if")


def _cast(node: exp.Cast, scope: Scope) -> Expression:
    if node.args.get("format") or node.args.get("default"):
        raise unsupported(node)
    value = bind_node(node.this, scope)
    if node.to.is_type("interval") and isinstance(value, Literal) and isinstance(value.value, str):
        return parse_interval(value.value)
    return explicit_cast(value, _data_type(node.to), "try_cast" if isinstance(node, exp.TryCast) else "cast")


def _data_type(node: exp.Expr) -> pl.DataType:
    name = getattr(node.this, "name", "")
    if name == "ARRAY" and node.expressions and not node.args.get("values"):
        return pl.List(_data_type(node.expressions[0]))
    if name == "DECIMAL":
        precision, scale, *_ = [*(digits.name for digits in node.expressions), "0"]
        return parse_type(f"decimal({precision},{scale})")
    if name in _TYPES and not node.expressions:
        return _TYPES[name]
    try:
        return parse_type(node.sql("duckdb").lower())
    except UsageError as error:
        raise Unsupported(str(error), error.near) from None


def _interval(node: exp.Interval, scope: Scope) -> Expression:
    count, unit = bind_node(node.this, scope), node.text("unit")
    if isinstance(count, Literal) and is_text_literal(count) and not unit:
        return parse_interval(str(count.value))
    if not unit:
        raise UsageError("an interval needs a unit, as in: interval 3 day", "interval")
    count = coerce(count, INTEGER) if is_text_literal(count) else count
    return call(f"to_{date_part(unit, UNITS)}s", count, display_name="interval")


def _trim(node: exp.Trim, scope: Scope) -> Expression:
    function = {"LEADING": "ltrim", "TRAILING": "rtrim"}.get(str(node.args.get("position")).upper(), "trim")
    return call(function, *(bind_node(operand, scope) for operand in (node.this, node.expression) if operand))


def _bracket(node: exp.Bracket, scope: Scope) -> Expression:
    if len(node.expressions) != 1 or node.expressions[0].args.get("step"):
        raise unsupported(node)
    value, index = bind_node(node.this, scope), node.expressions[0]
    if isinstance(index, exp.Slice):
        ends = zip((index.this, index.expression), (1, -1), strict=True)
        first, last = (bind_node(end, scope) if end else literal(default) for end, default in ends)
        return call("list_slice", value, first, last, display_name="slicing")
    key = bind_node(index, scope)
    if isinstance(key, Literal) and isinstance(key.value, str):
        return struct_field(value, key.value)
    if widened_type(value.type) == TEXT:
        return call("substr", value, key, literal(1), display_name="indexing")
    return call("list_extract", value, key, display_name="indexing")


def _distinct_from(node: exp.NullSafeNEQ, scope: Scope) -> Expression:
    sides = (bind_node(side, scope) for side in (node.this, node.expression))
    return call("not", call("is_not_distinct", *sides, display_name="is distinct from"))


_BINDERS: dict[type[exp.Expr], Callable[[Any, Scope], Expression]] = {
    exp.Column: _column,
    exp.Dot: _dot,
    exp.Paren: lambda node, scope: _bind_or_delegate(node.this, scope),
    exp.Null: lambda node, scope: NULL,
    exp.Boolean: lambda node, scope: literal(node.this),
    exp.Literal: lambda node, scope: literal(node.this) if node.is_string else parse_number(node.this),
    exp.ByteString: lambda node, scope: literal(node.this),  # e'a\tb'
    exp.RawString: lambda node, scope: literal(node.this),  # $$it's$$
    exp.Placeholder: lambda node, scope: _parameter(parameter_value(node)),
    exp.Array: lambda node, scope: call(
        "list_value", *(bind_node(item, scope) for item in node.expressions), display_name="a list"
    ),
    exp.Neg: _negative,
    exp.Anonymous: _function_call,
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
