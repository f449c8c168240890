"""Finds the tables that a database's own SQL reads and changes, with sqlglot's parser for its dialect."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cache, lru_cache

from sqlglot import Dialect, Parser, exp
from sqlglot.errors import SqlglotError

from pipecfg.databases.lexer import sqlglot_name
from pipecfg.databases.parameters import split_statements
from pipecfg.protocols import Sql
from pipecfg.storage.locations import SOME_VALUE

_RESPELT = {  # what sqlglot lacks, in words of the same effect on tables
    r"^replace\b": "insert",
    r"\bwith\s+(no\s+)?data\s*$|\bon\s+commit\s+(drop|(delete|preserve)\s+rows)\b": "",
    r"^refresh\s+materialized\s+view(\s+concurrently)?\b": "refresh table",
}
_WITHOUT_TABLES = re.compile(
    r"(?is)(pragma|savepoint|release|rollback|drop\s+index|set(?!.*(search_path|schema|role|select|from)))\b"
)
_SETS_VARIABLE = re.compile(r"(?i)^set\s+(@|variable\s+)\w+\s*:?=")
_ONLY_READ = (exp.Query, exp.Values, exp.Pivot, exp.Analyze, exp.Grant, exp.Revoke, exp.Comment)
_MAKE_ROWS = re.compile(r"generate_(series|subscripts)|range|unnest|jsonb?_\w+|regexp_\w+|string_to_table")
_READ_FILES = re.compile(r"read_(csv|parquet|(nd)?json|xlsx|text|blob)\w*|parquet_scan")  # DuckDB's


class Action(Enum):
    """What a statement does to a table."""

    FILL = auto()  # it inserts or updates rows
    DELETE = auto()
    EMPTY = auto()  # it deletes all rows
    BUILD = auto()  # it creates the table from a query
    DEFINE = auto()  # it creates or alters a table or a view
    DROP = auto()  # or renames it


@dataclass
class SqlTables:
    """What some statements do. A name is `table` or `schema.table`, with a * for what only the run can tell."""

    reads: list[str] = field(default_factory=list)  # without the tables that earlier statements have made
    files: list[str] = field(default_factory=list)  # those that DuckDB reads
    changes: list[tuple[Action, str]] = field(default_factory=list)
    views: dict[str, "SqlTables"] = field(default_factory=dict)  # those that are created, with what each reads
    schemas: list[str] = field(default_factory=list)  # those that are created
    functions: set[str] = field(default_factory=set)  # the called ones that sqlglot does not know, in lower case
    is_complete: bool = True  # or else they may use any other table too

    def changed(self, *actions: Action) -> list[str]:
        return list(dict.fromkeys(name for action, name in self.changes if action in actions))


@lru_cache(maxsize=1000)
def tables_in(sql: str, url: str) -> SqlTables:
    """Return what the statements do, in the SQL of the database at this URL. Temporary tables are left out.

    >>> found = tables_in("with new as (select * from raw.a) insert into b select * from new", "postgresql:///shop")
    >>> found.reads, found.changed(Action.FILL)
    (['raw.a'], ['b'])
    """
    dialect = sqlglot_name(re.split("[+:]", url.strip())[0])
    reader = _Reader(dialect if dialect and Dialect.get(dialect) else "postgres", url)
    for statement in split_statements(Sql((sql.replace("\ufdd0", ""),)), [reader.dialect]):
        try:
            reader.add(str(statement))
        except (SqlglotError, RecursionError):
            reader.found.is_complete = False
    return reader.found


class _Reader:
    """Goes through the statements of one transaction."""

    def __init__(self, dialect: str, url: str) -> None:
        self.found, self.dialect = SqlTables(), dialect
        # DuckDB takes its file's name for that of the default schema.
        self._own_name = re.split("[.?]", url.rpartition("/")[2])[0].casefold() if dialect == "duckdb" else None
        self._temporary: set[str] = set()
        self._made: set[str] = set()

    def add(self, statement: str) -> None:
        if _WITHOUT_TABLES.match(statement := _SETS_VARIABLE.sub("select ", statement)):
            return
        tree, found = _parse(statement, self.dialect), self.found
        if isinstance(tree, exp.Create) and tree.kind == "SCHEMA":
            found.schemas.append(tree.this.db)
            return
        for table in tree.find_all(exp.Table):
            if not table.catalog and table.db.casefold() == self._own_name:
                table.set("db", None)
        targets = [target for node in tree.walk() for target in _targets(node)]
        found.is_complete &= bool(targets) or isinstance(tree, _ONLY_READ)
        found.functions |= {call.name.lower() for call in tree.find_all(exp.Anonymous)}
        names = self._sources(tree, {id(table) for _, table in targets if not _is_read_too(table)})
        if self.dialect == "duckdb" and isinstance(tree, exp.Create) and tree.kind == "VIEW":
            schema = targets[0][1].db  # in which a view looks first
            names += [f"{schema}.{name}" for name in names if schema and "." not in name]
        found.reads += [name for name in names if name.casefold() not in self._made and name not in found.reads]
        is_temporary = tree.find(exp.TemporaryProperty) or any(
            into.args.get("temporary") for into in tree.find_all(exp.Into)
        )
        for action, table in targets:
            name = _name(table)
            if action in (Action.BUILD, Action.DEFINE) and not (tree.args.get("exists") or _is_read_too(table)):
                self._made.add(name.casefold())
            if is_temporary:
                self._temporary.add(name.casefold())
            if not self._is_temporary(table):
                found.changes.append((action, name))
                if isinstance(tree, exp.Create) and tree.kind == "VIEW":
                    found.views[name] = replace(found, reads=names, changes=[], views={})

    def _sources(self, tree: exp.Expr, targets: set[int]) -> list[str]:
        """Return the tables that a statement names, apart from those that it only changes."""
        lists = (test.args["field"].name for test in tree.find_all(exp.In) if test.args.get("field"))
        names = [name for name in lists if name != SOME_VALUE]  # in SQLite, `in` takes a table
        for table in tree.find_all(exp.Table, bfs=False):
            if isinstance(call := table.this, exp.Func):
                name = call.name if isinstance(call, exp.Anonymous) else call.sql_name().removeprefix("EXPLODING_")
                if self.dialect == "duckdb" and _READ_FILES.fullmatch(name.lower()):
                    first = next(iter(call.expressions), None) if isinstance(call, exp.Anonymous) else call.this
                    self._add_files(first or next(iter(call.expressions), exp.null()))
                else:
                    self.found.is_complete &= bool(_MAKE_ROWS.fullmatch(name.lower()))
            elif self.dialect == "duckdb" and re.search("[./]", table.name):
                self._add_files(exp.Literal.string(table.name))
            elif not (id(table) in targets or _is_no_table(table) or self._is_temporary(table)):
                names.append(_name(table))
        return list(dict.fromkeys(filter(None, names)))

    def _add_files(self, given: exp.Expr) -> None:
        for path in given.expressions if isinstance(given, exp.Array) else [given]:
            if path.is_string and SOME_VALUE not in path.name:
                self.found.files.append(path.name)
            else:
                self.found.is_complete = False

    def _is_temporary(self, table: exp.Table) -> bool:
        own_schema = {"postgres": "pg_temp", "sqlite": "temp"}.get(self.dialect)
        return table.db.casefold() == own_schema or _name(table).casefold() in self._temporary


def _parse(statement: str, dialect: str) -> exp.Expr:
    for pattern, words in _RESPELT.items():
        statement = re.sub(pattern, words, statement, flags=re.IGNORECASE)
    if name := re.match(r"refresh table(.*)", statement, re.DOTALL):
        return exp.Refresh(this=_parse(f"select 1 from {name[1]}", dialect).find(exp.Table))
    language = Dialect.get_or_raise(dialect)
    tree, *others = _quiet(language.parser_class)(dialect=language).parse(language.tokenize(statement), statement)
    if others or tree is None:
        raise SqlglotError("not one statement")
    return tree


@cache
def _quiet(parser: type[Parser]) -> type[Parser]:
    """Return a parser that logs nothing about a statement that it does not know."""
    return type(parser.__name__, (parser,), {"_warn_unsupported": lambda self: None})


def _targets(node: exp.Expr) -> Iterator[tuple[Action, exp.Table]]:
    """Yield the tables that one part of a statement changes."""
    kind = str(node.args.get("kind")).upper()
    match node:
        case exp.Insert() | exp.Update() | exp.Merge():
            action, parts = Action.FILL, [node.this]
        case exp.Delete():
            is_all = not any(map(node.args.get, ("where", "using", "tables", "limit")))
            action, parts = Action.EMPTY if is_all else Action.DELETE, [node.this]
        case exp.TruncateTable() if str(node.args.get("option")).upper() != "CASCADE":
            action, parts = Action.EMPTY, node.expressions
        case exp.Into() | exp.Refresh():
            action, parts = Action.BUILD, [node.this]
        case exp.Create() if kind in ("TABLE", "VIEW", "INDEX"):
            action, parts = Action.BUILD if kind == "TABLE" and node.expression else Action.DEFINE, [node.this]
        case exp.Drop() if kind in ("TABLE", "VIEW"):
            action, parts = Action.DROP, node.args.get("tables") or [node.this]
        case exp.Alter() if kind == "TABLE":
            action, parts = Action.DROP if node.find(exp.AlterRename) else Action.DEFINE, [node.this]
        case exp.AlterRename() if isinstance(node.parent, exp.Alter) and node.parent.kind == "TABLE":
            node.this.set("db", node.this.args.get("db") or node.parent.this.args.get("db"))
            action, parts = Action.BUILD, [node.this]
        case _:
            return
    for part in filter(None, parts):  # in MySQL, any table of a join may be changed
        inner = part.walk(prune=lambda child: isinstance(child, exp.Query | exp.Reference | exp.LikeProperty))
        yield from ((action, table) for table in inner if isinstance(table, exp.Table) and not _is_hint(table))


def _is_read_too(target: exp.Table) -> bool:
    """Return whether a statement works on what its target has. One that only adds or deletes rows does not."""
    is_joined = bool(target.args.get("joins")) or isinstance(target.parent, exp.Join)
    return is_joined or isinstance(target.parent, exp.Update | exp.Merge | exp.Alter | exp.Index | exp.Refresh)


def _is_hint(table: exp.Table) -> bool:
    """Return whether a name is that of an index, or only points at a table that is named elsewhere."""
    return table.arg_key in ("indexed", "tables") and not isinstance(table.parent, exp.Drop | exp.Analyze)


def _is_no_table(table: exp.Table) -> bool:
    """Return whether a name is a hint, or that of a common table expression which can be seen from it."""
    if _is_hint(table) or isinstance(table.parent, exp.Lock):
        return True
    node: exp.Expr = table
    while not table.db and (parent := node.parent):
        if isinstance(parent, exp.With):
            visible = parent.expressions if parent.recursive else parent.expressions[: node.index]
        else:
            clause = parent.args.get("with_")
            visible = clause.expressions if clause and clause is not node else []
        if any(cte.alias.casefold() == table.name.casefold() for cte in visible):
            return True
        node = parent
    return False


def _name(table: exp.Table) -> str:
    return ".".join(filter(None, [table.db, table.name])).replace(SOME_VALUE, "*")
