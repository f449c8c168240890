"""Parses a query and checks what can be checked before its tables are known."""

from sqlglot import exp

from pipecfg.errors import UsageError
from pipecfg.protocols import Sql
from pipecfg.sql.parse import check_calls, parse_sql
from pipecfg.tables.expr.unsupported import UnknownSyntax

_COMMON_CLAUSES = "with_ order limit offset"
# The parts that each node may have. Any other would be ignored, so the query is left to DuckDB.
_ALLOWED_ARGS: dict[type[exp.Expr], str] = {
    exp.Select: f"expressions from_ joins where group having windows qualify distinct {_COMMON_CLAUSES}",
    exp.Union: f"this expression distinct by_name {_COMMON_CLAUSES}",
    exp.Intersect: f"this expression distinct {_COMMON_CLAUSES}",
    exp.Except: f"this expression distinct {_COMMON_CLAUSES}",
    exp.Subquery: f"this alias joins {_COMMON_CLAUSES}",
    exp.Values: f"expressions alias joins {_COMMON_CLAUSES}",
    exp.Table: "this alias joins",
    exp.Join: "this on using side kind method",
    exp.With: "expressions",
    exp.CTE: "this alias materialized",
    exp.Group: "expressions all",
    exp.Order: "this expressions",
    exp.Ordered: "this desc nulls_first",
    exp.Limit: "expression limit_options",
    exp.LimitOptions: "rows",
    exp.Offset: "expression",
    exp.Star: "except_ replace rename",
}
ONE_SELECT = "'sql' takes one SELECT, and no other statement"
NO_FILES = (
    "a query takes `input` and stored tables by their plain names, and no file, setting or ${}; "
    "load a file with a read step in an earlier job"
)


def parse_query(sql: Sql) -> exp.Expr:
    query = parse_sql(sql)
    if not isinstance(query, exp.Query | exp.Values):
        raise UnknownSyntax(ONE_SELECT, next(iter(sql.pieces[0].split()), None))
    for node in query.walk():
        _check_supported(node)
    check_calls(query)
    for select in list(query.find_all(exp.Select)):
        _inline_named_windows(select)
    return query


def table_names(query: exp.Expr) -> list[str]:
    """Return the names of the tables that the query reads, without its own CTEs."""
    return list(dict.fromkeys(table.name for table in query.find_all(exp.Table) if not find_cte(table)))


def find_cte(table: exp.Table) -> exp.Expr | None:
    """Return the nearest CTE with the table's name. A CTE sees only those defined above it."""
    node: exp.Expr = table
    while parent := node.parent:
        if isinstance(parent, exp.With):
            visible = parent.expressions[: node.index]
        else:
            visible = clause.expressions if (clause := parent.args.get("with_")) and clause is not node else []
        if found := next((cte for cte in visible if cte.alias.casefold() == table.name.casefold()), None):
            assert isinstance(found, exp.CTE)
            return found
        node = parent
    return None


def star_of(node: exp.Expr) -> exp.Star | None:
    """Return the star node of `*` or `t.*`, else None."""
    star = node.this if isinstance(node, exp.Column) else node
    return star if isinstance(star, exp.Star) else None


def has_star(query: exp.Expr) -> bool:
    return any(star_of(expression) for select in query.find_all(exp.Select) for expression in select.expressions)


def _unsupported(word: str) -> UsageError:
    shown = word.strip("_").replace("_", " ")
    return UnknownSyntax(f"{shown.upper()} is not supported here", shown)


def _check_supported(node: exp.Expr) -> None:
    if isinstance(node, exp.Table) and (not isinstance(node.this, exp.Identifier) or node.db):
        raise UnknownSyntax(NO_FILES, node.this.name if node.this else None)
    if isinstance(node, exp.Lateral | exp.Unnest | exp.Rollup | exp.Cube | exp.GroupingSets | exp.Pivot | exp.Collate):
        raise _unsupported(node.key)
    if isinstance(node, exp.Anonymous) and any(isinstance(argument, exp.Select) for argument in node.expressions):
        raise _unsupported(node.name)  # as in array(select …)
    for part, value in node.args.items() if type(node) in _ALLOWED_ARGS else ():
        if value and part not in _ALLOWED_ARGS[type(node)].split():
            raise _unsupported(part)
    if isinstance(node, exp.Join):
        for word in {node.method, node.kind} - {"", "NATURAL", "INNER", "OUTER", "CROSS", "SEMI", "ANTI"}:
            raise _unsupported(word.lower())
    if isinstance(node, exp.Placeholder) and (node.arg_key == "alias" or isinstance(node.parent, exp.TableAlias)):
        raise UsageError("a ${} is a value, so it cannot be a name")
    if isinstance(node, exp.Select) and not node.expressions:
        raise UsageError("SELECT needs a column, or *", "select")
    if isinstance(node, exp.With):
        names = [expression.alias.casefold() for expression in node.expressions]
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise UsageError(f"WITH defines '{repeated}' twice", repeated)


def _inline_named_windows(select: exp.Select) -> None:
    """Copy each named window's definition into the calls that use it."""
    definitions = select.args.get("windows") or []
    uses = [
        window
        for window in select.find_all(exp.Window)
        if window.parent_select is select and window.arg_key != "windows"
    ]
    named: dict[str, exp.Expr] = {}
    for window in [*definitions, *uses]:
        if name := window.alias:
            if name.casefold() not in named:
                raise UsageError(f"unknown window '{name}'", name, named)
            for part in ("partition_by", "order", "spec"):
                if value := named[name.casefold()].args.get(part):
                    if window.args.get(part):
                        raise UsageError(f"a window can add to '{name}', but not replace a part of it", name)
                    window.set(part, [item.copy() for item in value] if isinstance(value, list) else value.copy())
            window.set("alias", None)
        if window.arg_key == "windows":
            named[window.name.casefold()] = window
