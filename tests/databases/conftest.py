import json
import os
import sqlite3
from contextlib import ExitStack, closing
from uuid import uuid4

import duckdb
import polars as pl
import psycopg
import pytest
from sqlalchemy import NullPool, create_engine

from pipecfg import PipelineContext
from pipecfg.databases.database import parse_url


class Db:
    """An empty database, reached through pipelines, and directly by `sql`."""

    def __init__(self, project, url):
        self.project, self.url, self.is_sqlite = project, url, url.startswith("sqlite")

    def sql(self, *statements):
        file = self.project.folder / self.url.partition("?")[0].rpartition("/")[2]
        with closing(sqlite3.connect(file) if self.is_sqlite else psycopg.connect(self.url)) as connection:
            for statement in statements:
                cursor = connection.execute(statement)
                rows = cursor.fetchall() if cursor.description else None
            connection.commit()
        return rows

    def run(self, steps, input=None, **environment):
        taken = []

        def take(input: pl.DataFrame):
            taken.append(input)

        config = {"environment": {"db": self.url, **environment}, "pipeline": [{"job": [*steps, "take"]}]}
        with PipelineContext(self.project.write("p.yaml", json.dumps(config, ensure_ascii=False))) as pc:
            pc.register(take)
            pc.execute(input)
        return taken[0]

    def write(self, rows, table="t", **options):
        self.run([{"write": {"database": "${db}", "table": table, **options}}], pl.DataFrame(rows))

    def read(self, table="t"):
        return self.run([{"read": {"database": "${db}", "table": table}}])

    def query(self, query, **environment):
        return self.run([{"read": {"database": "${db}", "query": query}}], **environment)


class MySqlDb(Db):
    def sql(self, *statements):
        with create_engine(self.url, poolclass=NullPool).begin() as connection:
            for statement in statements:
                result = connection.exec_driver_sql(statement, execution_options={"no_parameters": True})
                rows = list(map(tuple, result)) if result.returns_rows else None
        return rows


class DuckDb(Db):
    def sql(self, *statements):
        with duckdb.connect(self.project.folder / self.url.partition("?")[0].rpartition("/")[2]) as connection:
            return [connection.execute(statement).fetchall() for statement in statements][-1]


@pytest.fixture
def duck(project):
    return DuckDb(project, "duckdb:///shop.duckdb")


@pytest.fixture
def mysql(project):
    if not (url := os.environ.get("PIPECFG_TEST_MYSQL")):
        assert os.environ.get("CI") != "true", "CI must start MariaDB"
        pytest.skip("needs MariaDB: source .ci/mariadb")
    server, name = MySqlDb(project, url), f"test_{uuid4().hex}"
    server.sql(f"create database {name}")
    yield MySqlDb(project, f"{url.rpartition('/')[0]}/{name}")
    server.sql(f"drop database {name}")


@pytest.fixture
def sqlite(project):
    return Db(project, "sqlite:///shop.db")


@pytest.fixture
def postgres(project):
    server = os.environ.get("PIPECFG_TEST_POSTGRES")
    if not server:
        assert os.environ.get("CI") != "true", "CI must start PostgreSQL"
        pytest.skip("needs PostgreSQL: source .ci/postgres")
    name = f"test_{uuid4().hex}"
    with psycopg.connect(server, autocommit=True) as connection:
        connection.execute(f"create database {name}")
        yield Db(project, f"{server.rpartition('/')[0]}/{name}")
        connection.execute(f"drop database {name} with (force)")


@pytest.fixture(params=["sqlite", "postgres"])
def db(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def pooled(postgres):
    """The `postgres` database, through PgBouncer."""
    pooler = os.environ.get("PIPECFG_TEST_PGBOUNCER")
    if not pooler:
        assert os.environ.get("CI") != "true", "CI must start PgBouncer"
        pytest.skip("needs PgBouncer: source .ci/postgres")
    return Db(postgres.project, f"{pooler.rpartition('/')[0]}/{postgres.url.rpartition('/')[2]}")


@pytest.fixture
def clerk(postgres):
    """The `postgres` database, for a role that has only what a test grants to `public`."""
    role = f"clerk_{uuid4().hex}"
    postgres.sql(f"create role {role}")
    yield Db(postgres.project, f"{postgres.url}?options=-crole%3D{role}")
    postgres.sql(f"drop owned by {role} cascade", f"drop role {role}")


@pytest.fixture
def make_db(project, request):
    """Make an empty database of a kind. A test may have several, each with its own name."""
    kinds, cleanup = set(), ExitStack()

    def make(kind, name):
        if kind in ("sqlite", "duckdb"):
            return (
                Db(project, f"sqlite:///{name}.db") if kind == "sqlite" else DuckDb(project, f"duckdb:///{name}.duckdb")
            )
        first, name = request.getfixturevalue(kind), f"{name}_{uuid4().hex}"
        if kind not in kinds:
            kinds.add(kind)
            return first
        url = parse_url(os.environ[f"PIPECFG_TEST_{kind.upper()}"])
        server = cleanup.enter_context(create_engine(url, poolclass=NullPool, isolation_level="AUTOCOMMIT").connect())
        server.exec_driver_sql(f"create database {name}")
        cleanup.callback(server.exec_driver_sql, f"drop database {name}{' with (force)' * (kind == 'postgres')}")
        return type(first)(project, f"{first.url.rpartition('/')[0]}/{name}")

    with cleanup:
        yield make
