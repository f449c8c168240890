"""Binds what follows from a SELECT's tables: its columns, conditions, groups and order."""

from dataclasses import replace

from sqlglot import exp

from pipecfg.errors import UsageError
from pipecfg.sql.bind import bind_parsed
from pipecfg.sql.query.block import Block, parts_of
from pipecfg.sql.query.joins import conjuncts
from pipecfg.sql.query.names import Field, Names, unknown
from pipecfg.sql.query.syntax import star_of
from pipecfg.tables.columns import find_column
from pipecfg.tables.expr.functions import condition
from pipecfg.tables.expr.literals import NULL
from pipecfg.tables.expr.tree import Aggregate, Expression, Literal, SortKey, Window, children, columns_in, is_rowwise

_MAX_ROWS = 2**32 - 1


def bind_select(node: exp.Expr, block: Block, scope: Names) -> None:
    aliases: dict[str, Expression] = {}
    scope = replace(scope, earlier=aliases)
    for each in node.expressions:
        if star := star_of(each):
            block.outputs += _expanded(star, each.text("table"), scope)
            continue
        value = bind_parsed(each.unalias(), scope)
        block.outputs.append((each.alias or _name(each, value, scope), value))
        if each.alias:
            aliases[each.alias] = value
    if where := node.args.get("where"):
        block.conditions += conditions_of(where.this, scope, "WHERE")
    if group := node.args.get("group"):
        block.keys = _keys(group, block, scope)
    elif node.args.get("having") or parts_of(block.late_expressions(), Aggregate):
        block.keys = []

    scope = replace(scope, grouped_by=block.keys)
    if having := node.args.get("having"):
        block.having = condition(bind_parsed(having.this, scope), "HAVING")
        if parts_of([block.having], Window):
            raise UsageError("HAVING cannot hold a window; use QUALIFY", "having")
    if qualify := node.args.get("qualify"):
        block.qualify = condition(bind_parsed(qualify.this, scope), "QUALIFY")
    if (distinct := node.args.get("distinct")) and (on := distinct.args.get("on")):
        keys = on.expressions if isinstance(on, exp.Tuple) else [on]
        block.distinct_on = [_output_or_value(key, block, scope, "DISTINCT ON") for key in keys]
    block.distinct = bool(distinct) and not block.distinct_on
    bind_ending(node, block, scope)


def bind_ending(node: exp.Expr, block: Block, scope: Names) -> None:
    """ORDER BY, LIMIT and OFFSET, which any query may have."""
    for key in node.args["order"].expressions if node.args.get("order") else ():
        is_all = isinstance(key.this, exp.Var) and key.this.name.upper() == "ALL"
        values = [v for _, v in block.outputs] if is_all else [_output_or_value(key.this, block, scope, "ORDER BY")]
        block.order += [SortKey(each, bool(key.args.get("desc")), not key.args.get("nulls_first")) for each in values]
    if limit := node.args.get("limit"):
        is_fetch = isinstance(limit, exp.Fetch)
        count = (limit.args.get("count") or exp.Literal.number(1)) if is_fetch else limit.expression
        block.limit = _count(count, scope, "LIMIT")
    if offset := node.args.get("offset"):
        block.offset = _count(offset.expression, scope, "OFFSET") or 0
    if block.keys is None and parts_of(block.late_expressions(), Aggregate):
        block.keys = []
    _check_nesting(block, scope)


def conditions_of(node: exp.Expr, scope: Names, clause: str) -> list[Expression]:
    test = condition(bind_parsed(node, scope), clause)
    if not is_rowwise(test):
        raise UsageError(f"{clause} cannot hold an aggregate or a window; use HAVING or QUALIFY", clause.lower())
    return conjuncts(test)


def _name(node: exp.Expr, value: Expression, scope: Names) -> str:
    node = node.unnest() if isinstance(node, exp.Paren) else node
    if not isinstance(node, exp.Column | exp.Dot):
        return node.sql("duckdb", normalize_functions="lower", comments=False)
    spellings = ".".join(part.name for part in node.parts).casefold(), node.name.casefold()
    own = (each.name for each in scope.fields if each.value == value)
    return next((name for name in own if name.casefold().endswith(spellings)), node.name)


def _expanded(star: exp.Star, table: str, scope: Names) -> list[tuple[str, Expression]]:
    if not scope.tables:
        raise UsageError("* needs a table; add FROM", "*")
    if table and table.casefold() not in map(str.casefold, scope.tables):
        raise UsageError(f"unknown table '{table}' in {table}.*", table, scope.tables)
    fields = scope.of_table(table) if table else [each for each in scope.fields if not each.merged]

    def meant(name: str, table: str = "") -> list[Field]:
        among = scope.of_table(table) if table else fields
        if name.casefold() not in (each.name.casefold() for each in among):
            raise unknown(name, (each.name for each in among))
        exact = [each for each in among if each.name == name]
        return exact or [each for each in among if each.name.casefold() == name.casefold()]

    dropped = [found for each in star.args.get("except_") or () for found in meant(each.name, each.text("table"))]
    names: dict[Field, str] = {}
    values: dict[Field, Expression] = {}
    for each in [*(star.args.get("replace") or ()), *(star.args.get("rename") or ())]:
        if not each.alias:
            raise UsageError("write REPLACE (value AS column), or RENAME (column AS name)", each.arg_key)
        if each.arg_key == "rename":
            names |= dict.fromkeys(meant(each.this.name, each.this.text("table")), each.alias)
        else:
            values |= dict.fromkeys(meant(each.alias), bind_parsed(each.this, scope))
    kept = [(names.get(each, each.name), values.get(each, each.value)) for each in fields if each not in dropped]
    if dropped and not kept and not scope.lenient and star.parent_select and len(star.parent_select.expressions) == 1:
        raise UsageError("EXCLUDE leaves no column", "exclude")
    return kept


def _keys(group: exp.Expr, block: Block, scope: Names) -> list[Expression] | None:
    if group.args.get("all"):
        return [value for _, value in block.outputs if is_rowwise(value) and columns_in(value)] or None
    nodes = [key for each in group.expressions for key in (each.expressions if type(each) is exp.Tuple else [each])]
    keys = [_at_position(each, block, scope, "GROUP BY") or bind_parsed(each, scope) for each in nodes]
    if not all(map(is_rowwise, keys)):
        raise UsageError("GROUP BY cannot hold an aggregate or a window", "group")
    return keys


def _at_position(node: exp.Expr, block: Block, scope: Names, clause: str) -> Expression | None:
    node = node.unnest() if isinstance(node, exp.Paren) else node
    if not node.is_int:
        return None
    if 1 <= (place := int(node.to_py())) <= len(block.outputs):
        return block.outputs[place - 1][1]
    if scope.lenient and place > 0 and node.parent_select and node.parent_select.is_star:
        return NULL
    raise UsageError(f"{clause} {place} names no column: they go from 1 to {len(block.outputs)}", str(place))


def _output_or_value(node: exp.Expr, block: Block, scope: Names, clause: str) -> Expression:
    """A bare name is first of all one of the outputs."""
    node = node.unnest() if isinstance(node, exp.Paren) else node
    if isinstance(node, exp.Column) and not node.table:
        for outputs in (scope.earlier, dict(reversed(block.outputs))):
            if node.name.casefold() in map(str.casefold, outputs):
                return outputs[find_column(node.name, outputs)]
    if output := _at_position(node, block, scope, clause):
        return output
    if isinstance(value := bind_parsed(node, scope), Literal) and value.value is not None:
        raise UsageError(
            f"{clause} a constant does nothing; name a column, without single quotes or ${{}}", clause.lower()
        )
    return value


def _count(node: exp.Expr, scope: Names, clause: str) -> int | None:
    is_all = isinstance(node, exp.Column | exp.Var) and node.name.upper() == "ALL"
    match NULL if is_all else bind_parsed(node, scope):
        case Literal(value=None):
            return None
        case Literal(value=int(rows)) if rows >= 0:
            return min(rows, _MAX_ROWS)
    raise UsageError(f"{clause} takes a fixed whole number, 0 or more", clause.lower())


def _check_nesting(block: Block, scope: Names) -> None:
    """For what the binder cannot see, since it comes by way of an alias or from the outer query."""
    borrowed = {column.name for column in scope.outer.used.values()} if scope.outer else set()
    for part in parts_of(block.late_expressions(), Window):
        if parts_of(children(part), Window):
            raise UsageError("a window cannot stand inside another; work it out in a WITH query first", "over")
    for part in parts_of(block.late_expressions(), Aggregate):
        if not all(map(is_rowwise, children(part))):
            raise UsageError("an aggregate cannot hold another, or a window; work that out in a WITH query first")
        if columns_in(part) and columns_in(part) <= borrowed and not scope.lenient:
            raise UsageError("an aggregate in a subquery needs a column of the subquery's own tables")
