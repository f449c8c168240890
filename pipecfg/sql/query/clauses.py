"""Binds the clauses of a SELECT other than FROM: its columns, conditions, groups and order."""

from dataclasses import replace
from itertools import chain

from sqlglot import exp

from pipecfg.column import find_column, unknown_column
from pipecfg.errors import UsageError
from pipecfg.expressions.functions import as_condition
from pipecfg.expressions.literals import NULL
from pipecfg.expressions.signatures import SCALARS
from pipecfg.expressions.tree import (
    AggregateCall,
    Column,
    Expression,
    Literal,
    Unsupported,
    Window,
    children,
    is_rowwise,
    is_volatile,
    referenced_columns,
    walk,
)
from pipecfg.sql.aggregates import sort_key
from pipecfg.sql.bind import bind_parsed
from pipecfg.sql.parse import function_name
from pipecfg.sql.query.joins import BoundSelect, QueryState, conjuncts, find_all
from pipecfg.sql.query.scope import QueryColumn, QueryScope
from pipecfg.sql.query.syntax import star_of

_MAX_ROWS = 2**32 - 1
_LARGE_ALIAS = 20  # nodes


def bind_select(node: exp.Expr, select: BoundSelect, scope: QueryScope, state: QueryState) -> None:
    aliases: dict[str, Expression] = {}
    scope = replace(scope, aliases=aliases)
    can_stage = _uses_aliases_last(node)
    for expression in node.expressions:
        if star := star_of(expression):
            select.outputs += _expand_star(star, expression.text("table"), scope)
            continue
        value = bind_parsed(expression.unalias(), scope)
        if can_stage and expression.alias and _is_worth_a_stage(value, select, is_grouped=bool(node.args.get("group"))):
            select.stages[name := state.unique_name(expression.alias)] = value
            value = Column(value.type, name)
        select.outputs.append((expression.alias or _output_name(expression, value, scope), value))
        if expression.alias:
            aliases[expression.alias] = value
    if where := node.args.get("where"):
        select.conditions += bind_predicates(where.this, scope, "WHERE")
    if group := node.args.get("group"):
        select.keys = _group_keys(group, select, scope)
    elif node.args.get("having") or find_all(select.post_group_expressions(), AggregateCall):
        select.keys = []

    scope = replace(scope, grouped_by=select.keys)
    if having := node.args.get("having"):
        select.having = as_condition(bind_parsed(having.this, scope), "HAVING")
        if find_all([select.having], Window):
            raise UsageError("HAVING cannot hold a window; use QUALIFY", "having")
    if qualify := node.args.get("qualify"):
        select.qualify = as_condition(bind_parsed(qualify.this, scope), "QUALIFY")
    if (distinct := node.args.get("distinct")) and (on := distinct.args.get("on")):
        keys = on.expressions if isinstance(on, exp.Tuple) else [on]
        select.distinct_on = [_bind_sort_key(key, select, scope, "DISTINCT ON") for key in keys]
    select.distinct = bool(distinct) and not select.distinct_on
    bind_order_and_limit(node, select, scope)


def _uses_aliases_last(node: exp.Expr) -> bool:
    """Return whether aliases are used only where the rows and groups are settled: in the columns and their order."""
    early = [node.args[key] for key in ("where", "having") if node.args.get(key)]
    calls = (call for item in node.expressions for call in item.find_all(exp.Anonymous, exp.Filter, exp.Query))
    early += (call for call in calls if not isinstance(call, exp.Anonymous) or function_name(call) not in SCALARS)
    used = {column.name.casefold() for part in early for column in part.find_all(exp.Column)}
    return used.isdisjoint(item.alias.casefold() for item in node.expressions)


def _is_worth_a_stage(value: Expression, select: BoundSelect, *, is_grouped: bool) -> bool:
    """Return whether an alias becomes a column, so that those that build on it stay small. No group's key does."""
    if is_grouped and is_rowwise(value) and referenced_columns(value).isdisjoint(select.stages):
        return False
    return sum(1 for _ in walk(value)) > _LARGE_ALIAS or is_volatile(value)


def bind_order_and_limit(node: exp.Expr, select: BoundSelect, scope: QueryScope) -> None:
    """Bind ORDER BY, LIMIT and OFFSET, which any query may have."""
    for key in node.args["order"].expressions if node.args.get("order") else ():
        is_all = isinstance(key.this, exp.Var) and key.this.name.upper() == "ALL"
        values = (
            [value for _, value in select.outputs] if is_all else [_bind_sort_key(key.this, select, scope, "ORDER BY")]
        )
        select.order += [sort_key(value, key) for value in values]
    if limit := node.args.get("limit"):
        is_fetch = isinstance(limit, exp.Fetch)
        count = (limit.args.get("count") or exp.Literal.number(1)) if is_fetch else limit.expression
        select.limit = _row_count(count, scope, "LIMIT")
    if offset := node.args.get("offset"):
        select.offset = _row_count(offset.expression, scope, "OFFSET") or 0
    if select.keys is None and find_all(select.post_group_expressions(), AggregateCall):
        select.keys = []
    _check_nesting(select, scope)


def bind_predicates(node: exp.Expr, scope: QueryScope, clause: str) -> list[Expression]:
    """Bind a WHERE or ON condition and split it at its ANDs."""
    test = as_condition(bind_parsed(node, scope), clause)
    if not is_rowwise(test):
        raise UsageError(f"{clause} cannot hold an aggregate or a window; use HAVING or QUALIFY", clause.lower())
    return conjuncts(test)


def _output_name(node: exp.Expr, value: Expression, scope: QueryScope) -> str:
    node = node.unnest() if isinstance(node, exp.Paren) else node
    if not isinstance(node, exp.Column | exp.Dot):
        return node.sql("duckdb", normalize_functions="lower", comments=False)
    spellings = ".".join(part.name for part in node.parts).casefold(), node.name.casefold()
    own = (field.name for field in chain(scope.named(node.name), scope.fields) if field.value == value)
    return next((name for name in own if name.casefold().endswith(spellings)), node.name)


def _expand_star(star: exp.Star, table: str, scope: QueryScope) -> list[tuple[str, Expression]]:
    if not scope.tables:
        raise UsageError("* needs a table; add FROM", "*")
    if table and table.casefold() not in map(str.casefold, scope.tables):
        raise UsageError(f"unknown table '{table}' in {table}.*", table, scope.tables)
    fields = scope.table_fields(table) if table else [field for field in scope.fields if not field.merged]

    def matching(name: str, table: str = "") -> list[QueryColumn]:
        candidates = scope.table_fields(table) if table else fields
        if name.casefold() not in (field.name.casefold() for field in candidates):
            raise unknown_column(name, (field.name for field in candidates))
        exact = [field for field in candidates if field.name == name]
        return exact or [field for field in candidates if field.name.casefold() == name.casefold()]

    dropped = [
        found
        for excluded in star.args.get("except_") or ()
        for found in matching(excluded.name, excluded.text("table"))
    ]
    names: dict[QueryColumn, str] = {}
    values: dict[QueryColumn, Expression] = {}
    for modifier in [*(star.args.get("replace") or ()), *(star.args.get("rename") or ())]:
        if not modifier.alias:
            raise UsageError("write REPLACE (value AS column), or RENAME (column AS name)", modifier.arg_key)
        if modifier.arg_key == "rename":
            names |= dict.fromkeys(matching(modifier.this.name, modifier.this.text("table")), modifier.alias)
        else:
            values |= dict.fromkeys(matching(modifier.alias), bind_parsed(modifier.this, scope))
    kept = [(names.get(field, field.name), values.get(field, field.value)) for field in fields if field not in dropped]
    if dropped and not kept and not scope.lenient and star.parent_select and len(star.parent_select.expressions) == 1:
        raise UsageError("EXCLUDE leaves no column", "exclude")
    return kept


def _group_keys(group: exp.Expr, select: BoundSelect, scope: QueryScope) -> list[Expression] | None:
    if group.args.get("all"):
        used = ((value, referenced_columns(value)) for _, value in select.outputs if is_rowwise(value))
        return [value for value, names in used if names and names.isdisjoint(select.stages)] or None
    nodes = [
        key
        for expression in group.expressions
        for key in (expression.expressions if type(expression) is exp.Tuple else [expression])
    ]
    keys = [_output_at_position(node, select, scope, "GROUP BY") or bind_parsed(node, scope) for node in nodes]
    if not all(map(is_rowwise, keys)):
        raise UsageError("GROUP BY cannot hold an aggregate or a window", "group")
    return keys


def _output_at_position(node: exp.Expr, select: BoundSelect, scope: QueryScope, clause: str) -> Expression | None:
    node = node.unnest() if isinstance(node, exp.Paren) else node
    if not node.is_int:
        return None
    if 1 <= (position := int(node.to_py())) <= len(select.outputs):
        return select.outputs[position - 1][1]
    if scope.lenient and position > 0 and node.parent_select and node.parent_select.is_star:
        return NULL
    raise UsageError(f"{clause} {position} names no column: they go from 1 to {len(select.outputs)}", str(position))


def _bind_sort_key(node: exp.Expr, select: BoundSelect, scope: QueryScope, clause: str) -> Expression:
    """Bind a key of ORDER BY or DISTINCT ON. A bare name is looked up among the outputs first."""
    node = node.unnest() if isinstance(node, exp.Paren) else node
    if isinstance(node, exp.Column) and not node.table:
        for outputs in (scope.aliases, dict(reversed(select.outputs))):
            if node.name.casefold() in map(str.casefold, outputs):
                return outputs[find_column(node.name, outputs)]
    if output := _output_at_position(node, select, scope, clause):
        return output
    if isinstance(value := bind_parsed(node, scope), Literal) and value.value is not None:
        raise UsageError(
            f"{clause} a constant does nothing; name a column, without single quotes or ${{}}", clause.lower()
        )
    return value


def _row_count(node: exp.Expr, scope: QueryScope, clause: str) -> int | None:
    is_all = isinstance(node, exp.Column | exp.Var) and node.name.upper() == "ALL"
    match NULL if is_all else bind_parsed(node, scope):
        case Literal(value=None):
            return None
        case Literal(value=int(rows)) if rows >= 0:
            return min(rows, _MAX_ROWS)
    raise Unsupported(f"{clause} takes a fixed whole number, 0 or more", clause.lower())


def _check_nesting(select: BoundSelect, scope: QueryScope) -> None:
    """Reject nested aggregates and windows that the binder misses: those from an alias or the outer query."""
    correlated = {column.name for column in scope.outer.used.values()} if scope.outer else set()
    for part in find_all(select.post_group_expressions(), Window):
        if find_all(children(part), Window):
            raise UsageError("a window cannot stand inside another; work it out in a WITH query first", "over")
    for part in find_all(select.post_group_expressions(), AggregateCall):
        if not all(map(is_rowwise, children(part))):
            raise UsageError("an aggregate cannot hold another, or a window; work that out in a WITH query first")
        if referenced_columns(part) and referenced_columns(part) <= correlated and not scope.lenient:
            raise Unsupported("an aggregate in a subquery needs a column of the subquery's own tables")
