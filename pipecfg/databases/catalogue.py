"""Asks a database for what its tables' names do not tell: views, triggers, functions and the default schema."""

from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from dataclasses import dataclass, field
from pathlib import Path
from threading import Thread

from pipecfg.databases.database import DESCRIBE_TIMEOUT, Database, parse_url, transaction
from pipecfg.errors import DataError, NotFound, UsageError
from pipecfg.protocols import Value

# Each query gives a kind, a schema, a name and, for a view, its SQL.
_SQLITE = """
    select 'default', 'main', '', ''
    union all select type, 'main', tbl_name, sql from sqlite_master
    where type = 'view' or type = 'trigger' and name not glob 'pipecfg_marks_*'
    union all select 'trigger', 'main', link."table", '' from sqlite_master, pragma_foreign_key_list(name) as link
    where type = 'table' and (on_delete not in ('NO ACTION', 'RESTRICT') or on_update not in ('NO ACTION', 'RESTRICT'))
"""
# A table with partitions counts as a view of them.
_POSTGRES = """
    with own as (select oid, nspname from pg_namespace where nspname !~ '^(pg_|information_schema$)'),
    named as (
        select pg_class.oid, nspname, relname, quote_ident(nspname) || '.' || quote_ident(relname) as quoted
        from pg_class join own on own.oid = relnamespace where relkind in ('r', 'p', 'v', 'm', 'f')),
    routines as (
        select pg_proc.oid, proname from pg_proc join own on own.oid = pronamespace
        where provolatile <> 'i' and not exists (
            select from pg_depend where classid = 'pg_proc'::regclass and objid = pg_proc.oid and deptype = 'e')),
    links as (
        select ev_class as whole, refobjid as part
        from pg_rewrite join pg_depend on classid = 'pg_rewrite'::regclass and objid = oid where ev_class <> refobjid
        union select inhparent, inhrelid from pg_inherits)
    select 'default', unnest(current_schemas(false))::text, '', ''
    union all select 'function', '', proname, '' from routines
    union all select 'view', whole.nspname, whole.relname,
        'select 1 from ' || string_agg(coalesce(part.quoted, quote_ident(proname) || '()'), ', ')
    from links join named as whole on whole.oid = whole
        left join named as part on part.oid = part left join routines on routines.oid = part
    where part.oid is not null or routines.oid is not null group by 2, 3
    union all select 'trigger', nspname, relname, '' from named
    where oid in (select tgrelid from pg_trigger where not tgisinternal)
        or oid in (select confrelid from pg_constraint where concat(confdeltype, confupdtype) ~ '[cnd]')
"""
_DUCKDB = """
    select 'default', current_schema(), '', ''
    union all select 'view', schema_name, view_name, sql from duckdb_views() where not internal
    union all select 'function', '', function_name, '' from duckdb_functions() where not internal
"""
_MYSQL = """
    select 'default', coalesce(database(), ''), '', ''
    union all select 'view', table_schema, table_name, view_definition from information_schema.views
    where table_schema not in ('sys', 'mysql')
    union all select 'function', '', routine_name, '' from information_schema.routines where routine_schema <> 'sys'
    union all select 'trigger', event_object_schema, event_object_table, '' from information_schema.triggers
    where event_object_schema = database()
    union all select 'trigger', unique_constraint_schema, referenced_table_name, ''
    from information_schema.referential_constraints where constraint_schema = database()
        and (delete_rule not in ('NO ACTION', 'RESTRICT') or update_rule not in ('NO ACTION', 'RESTRICT'))
"""
_QUERIES = {"sqlite": _SQLITE, "postgresql": _POSTGRES, "duckdb": _DUCKDB, "mysql": _MYSQL, "mariadb": _MYSQL}


@dataclass
class Catalogue:
    default_schema: str = ""  # of a name that has none; empty if that may be any
    views: list[tuple[str, str, str]] = field(default_factory=list)  # the schema, the name and the SQL of each
    triggered: list[str] = field(default_factory=list)  # the tables with a trigger or a foreign key that cascades
    functions: set[str] = field(default_factory=set)  # those that users have defined, in lower case


def catalogue_of(url: str, folder: Path) -> Catalogue | None:
    """Return None if the database does not answer in a few seconds, or is of a kind that cannot tell."""
    try:
        return ask(url, folder, read_catalogue) if parse_url(url).get_backend_name() in _QUERIES else None
    except NotFound:  # a file that the run may make
        return Catalogue("main")
    except UsageError:  # which the step reports
        return None


def ask(url: str, folder: Path, question: Callable[[Database], Value]) -> Value | None:
    """Return an answer from a transaction that only reads; None if it fails, or takes more than a few seconds."""
    future: Future[Value] = Future()

    def answer() -> None:
        try:
            with transaction(url, folder, writes=False) as database:
                found = question(database)
            future.set_result(found)
        except Exception as error:
            future.set_exception(error)

    # No driver's own timeout covers all of a name's look-up, the login and a server that falls silent.
    Thread(target=copy_context().run, args=(answer,), daemon=True).start()
    try:
        return future.result(DESCRIBE_TIMEOUT)
    except (TimeoutError, DataError):
        return None


def read_catalogue(database: Database) -> Catalogue:
    rows = [tuple(row) for row in database.execute(_QUERIES[database.connection.dialect.name])]
    defaults = [schema for kind, schema, _, _ in rows if kind == "default"]
    return Catalogue(
        defaults[0] if len(defaults) == 1 else "",
        [(schema, name, sql) for kind, schema, name, sql in rows if kind == "view"],
        [f"{schema}.{name}" for kind, schema, name, _ in rows if kind == "trigger"],
        {name.lower() for kind, _, name, _ in rows if kind == "function"},
    )
