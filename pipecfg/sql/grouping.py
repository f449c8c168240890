"""Binds the calls that see more than one row: aggregates and windows."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from sqlglot import exp

from pipecfg.errors import UsageError
from pipecfg.sql.parse import arguments_of, function_name
from pipecfg.sql.scope import Scope
from pipecfg.tables.expr.functions import aggregate_call, condition, window_call
from pipecfg.tables.expr.signatures import AGGREGATES, PERCENTILES, WINDOWS
from pipecfg.tables.expr.tree import Aggregate, Call, Expression, Frame, Literal, SortKey, Window

Bind = Callable[[exp.Expr, Scope], Expression]

_AS_WINDOWS = {"first": "first_value", "last": "last_value"}
_MAX_OFFSET = 2**31


def modifiers_of(node: exp.Expr) -> dict[type[exp.Expr], exp.Expr]:
    """The DISTINCT, ORDER BY and IGNORE NULLS among a call's arguments."""
    found: dict[type[exp.Expr], exp.Expr] = {}
    for argument in node.expressions:
        while isinstance(argument, exp.Order | exp.IgnoreNulls | exp.RespectNulls | exp.Distinct):
            found[type(argument)] = argument
            argument = argument.this
    return found


def bind_aggregate_call(node: exp.Expr, scope: Scope, bind: Bind) -> Expression:
    name = _call_in(node).name
    if scope.keys is None and scope.inside:
        raise UsageError(f"{name} cannot stand inside {scope.inside}; work it out in an earlier step", name)
    if scope.keys is None:
        hint = "use it in an aggregate step, or add `over ()` to get its value on every row"
        raise UsageError(f"{name} makes one value from many rows; {hint}", name)
    return _aggregate(node, scope.rows(name), bind)


def bind_window(node: exp.Window, scope: Scope, bind: Bind) -> Expression:
    inner = node.this.this if isinstance(node.this, exp.IgnoreNulls | exp.RespectNulls) else node.this
    called = _call_in(inner)
    name, modifiers = called.name, modifiers_of(called)
    if scope.inside:
        raise UsageError(f"a window cannot stand inside {scope.inside}; derive it as a column first", name)
    if node.args.get("alias"):
        raise UsageError("named windows are not supported; write the window in brackets after `over`", node.alias)
    scope = replace(scope, inside=name)
    ignore_nulls = exp.IgnoreNulls in modifiers or isinstance(node.this, exp.IgnoreNulls)
    is_plain = inner is called and not modifiers.keys() & {exp.Distinct, exp.Order}
    function = _AS_WINDOWS.get(function_name(called), function_name(called)) if is_plain else function_name(called)
    made: Aggregate | Call
    if function in WINDOWS and is_plain:
        made = window_call(function, [bind(each, scope) for each in arguments_of(called)], name)
    else:
        made = _aggregate(inner, scope, bind)
    partition = tuple(bind(each, scope) for each in node.args.get("partition_by") or ())
    order = _sort_keys(node.args["order"].expressions if node.args.get("order") else (), scope, bind)
    return Window(made.type, made, partition, order, _frame(node.args.get("spec"), scope, bind), ignore_nulls)


def _call_in(node: exp.Expr) -> exp.Anonymous:
    while isinstance(node, exp.Filter | exp.WithinGroup):
        node = node.this
    if not isinstance(node, exp.Anonymous):
        raise UsageError(f"FILTER and OVER go right after an aggregate, not after {node.sql('duckdb')}")
    return node


def _aggregate(node: exp.Expr, scope: Scope, bind: Bind) -> Aggregate:
    called = _call_in(node)
    name, function, modifiers = called.name, function_name(called), modifiers_of(called)
    if function not in AGGREGATES:
        raise UsageError(f"{name} is no aggregate, so it takes no OVER, FILTER, DISTINCT or ORDER BY here", name)
    if exp.IgnoreNulls in modifiers:
        raise UsageError(f"IGNORE NULLS is for windows such as lag; use {name}(x) filter (where x is not null)", name)
    operands = arguments_of(called)
    if isinstance(called.parent, exp.WithinGroup) or name.lower() in PERCENTILES:
        operands = [_within_group(called), *operands]
    if function == "count" and operands and isinstance(operands[0], exp.Star) and not modifiers:
        operands = []
    made = aggregate_call(function, [bind(operand, scope) for operand in operands], name)
    is_distinct = exp.Distinct in modifiers
    if is_distinct and (not operands or not all(isinstance(each, Literal) for each in made.arguments[1:])):
        raise UsageError(f"DISTINCT in {name} works on one column only", name)
    where = condition(bind(node.expression.this, scope), "filter") if isinstance(node, exp.Filter) else None
    order = _sort_keys(modifiers[exp.Order].expressions if exp.Order in modifiers else (), scope, bind)
    return replace(made, where=where, distinct=is_distinct, order=order)


def _within_group(called: exp.Anonymous) -> exp.Expr:
    keys = called.parent.expression.expressions if isinstance(called.parent, exp.WithinGroup) else []
    if called.name.lower() not in PERCENTILES or len(keys) != 1 or keys[0].args.get("desc"):
        raise UsageError("WITHIN GROUP goes as in: percentile_cont(0.5) within group (order by x)", called.name)
    operand: exp.Expr = keys[0].this
    return operand


def _sort_keys(keys: Iterable[exp.Expr], scope: Scope, bind: Bind) -> tuple[SortKey, ...]:
    return tuple(
        SortKey(bind(key.this, scope), bool(key.args.get("desc")), not key.args.get("nulls_first")) for key in keys
    )


def _frame(spec: exp.Expr | None, scope: Scope, bind: Bind) -> Frame:
    if spec is None:
        return Frame()
    kind = spec.text("kind").lower()
    start, end = (_offset(spec, edge, scope, bind) for edge in ("start", "end"))
    is_known = kind == "rows" or (kind == "range" and not start and not end)
    if spec.args.get("exclude") or not spec.args.get("start") or not is_known:
        raise UsageError(
            "this window frame is not supported; use one like: rows between 2 preceding and current row", kind
        )
    if start is not None and end is not None and start > end:
        raise UsageError("this window frame ends before it starts", kind)
    return Frame(start, end, peers=kind == "range")


def _offset(spec: exp.Expr, edge: str, scope: Scope, bind: Bind) -> int | None:
    bound, is_before = spec.args.get(edge), spec.text(f"{edge}_side").lower() == "preceding"
    if bound is None or bound == "CURRENT ROW":
        return 0
    if bound == "UNBOUNDED":
        if is_before != (edge == "start"):
            raise UsageError("this window frame ends before it starts", "unbounded")
        return None
    rows = bind(bound, scope)
    if not (isinstance(rows, Literal) and type(rows.value) is int and rows.value >= 0):
        raise UsageError(
            "a window frame can only count a fixed number of rows, as in: rows 2 preceding", spec.text("kind")
        )
    return min(rows.value, _MAX_OFFSET) * (-1 if is_before else 1)
