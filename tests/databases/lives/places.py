"""The sources and targets of a load, as other programs see them."""

import csv
import io
import json
import re
import sqlite3
from contextlib import closing, contextmanager
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import duckdb
import fsspec
import polars as pl
import psycopg
import pymysql
from deltalake import DeltaTable
from sqlalchemy import make_url

from pipecfg.formats.options import WriteOptions
from pipecfg.storage.locations import Location
from pipecfg.write.marks import mark_keeper

SERVERS = ("postgres", "mysql")
TABLES = ("sqlite", "duckdb", *SERVERS)


class Row(NamedTuple):
    id: int
    n: int
    item: str  # of the loop
    at: datetime | None = None
    file: str = ""


class World:
    """A project's folder, and the servers that it may use."""

    def __init__(self, folder: Path, name, api, postgres=None, bucket=None, mysql=None):
        self.mysql, self.schema = mysql, make_url(mysql).database if mysql else name
        self.folder, self.name, self.api, self.postgres, self.bucket = folder, name, api, postgres, bucket

    def url(self, database):
        if database in SERVERS:
            return getattr(self, database)
        return f"{'duckdb' if database.endswith('.duckdb') else 'sqlite'}:///{database}"

    def sql(self, database, *statements):
        if database == "mysql" or database.endswith(".duckdb"):
            with self._cursor(database) as cursor:
                for statement in statements:
                    cursor.execute(statement)
                return cursor.fetchall()
        is_server = database == "postgres"
        with closing(psycopg.connect(self.postgres) if is_server else sqlite3.connect(self.folder / database)) as db:
            if not is_server:
                db.execute("pragma synchronous = off")
            for statement in statements:
                cursor = db.execute(statement)
                rows = cursor.fetchall() if cursor.description else None
            db.commit()
        return rows

    @contextmanager
    def _cursor(self, database):
        if database == "mysql":
            with pymysql.connect(**make_url(self.mysql).translate_connect_args(username="user"), autocommit=True) as db:
                yield db.cursor()
        else:
            with duckdb.connect(self.folder / database) as db:
                yield db

    def write(self, name, text):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        if not path.exists() or path.read_text() != text:
            path.write_text(text)


def as_csv(rows):
    return "id,n,item,at\n" + "".join(f"{row.id},{row.n},{row.item},{row.at}\n" for row in rows)


class Source:
    """Shows each item's rows in one kind of place. `name` tells it from another of that kind."""

    def __init__(self, world, kind, name="shop"):
        self.world, self.kind, self.name = world, kind, name
        self.archived = set()  # the files that have been moved to a folder within the inbox
        self._shown = {}

    def step(self, item):
        name, world = f"{self.name}_{item}", self.world
        if self.kind in ("files", "csv"):
            return {"read": name if self.kind == "files" else f"{name}.csv"}
        if self.kind == "api":
            url = f"{world.api.url}/{world.name}/{name}"
            return {"request": {"url": url, "params": {"since": "${mark}"}, "records": "data"}}
        return {"read": {"database": world.url(self._database), "table": self._table(name)}}

    @property
    def _database(self):
        return self.kind if self.kind in SERVERS else "source.duckdb" if self.kind == "duckdb" else "source.db"

    def _table(self, name):
        return f"{self.world.name}.{name}" if self.kind == "postgres" else name

    def show(self, item, rows):
        name, world = f"{self.name}_{item}", self.world
        if self._shown.get(item) == (state := (rows, set(self.archived))):
            return
        self._shown[item] = state
        if self.kind == "files":
            paths = {f"{name}/{'old/' * (row.file in self.archived)}{row.file}": row.file for row in rows}
            for path in (world.folder / name).rglob("*.csv"):
                if path.relative_to(world.folder).as_posix() not in paths:
                    path.unlink()
            for path, file in paths.items():
                world.write(path, as_csv(row for row in rows if row.file == file))
        elif self.kind == "csv":
            world.write(f"{name}.csv", as_csv(rows))
        elif self.kind == "api":
            world.api.rows[f"/{world.name}/{name}"] = rows
        else:
            table, values = self._table(name), (f"({row.id}, {row.n}, '{row.item}', '{row.at}')" for row in rows)
            at = '"at"' if self.kind == "duckdb" else "at"
            world.sql(
                self._database,
                f"create table if not exists {table} (id integer primary key, n integer, item text, {at} timestamp)",
                f"delete from {table}",
                f"insert into {table} values {', '.join(values)}",
            )


class Table:
    """A table of a database. The `other` one has the same name in another file or schema."""

    def __init__(self, world, kind, name, mode, other):
        self.world, self.kind, self.name, self.mode = world, kind, name, mode
        self._database = kind if kind in SERVERS else f"{'trial' if other else 'warehouse'}.{kind}"
        self._schema = f"{world.schema}{'_trial' * other}" if kind in SERVERS else "main"
        self._table = f"{self._schema}.{name}"

    def arguments(self, respelt=False):
        table = self._table if self.kind in SERVERS else self.name
        return {"database": self.world.url(self._database), "table": table.upper() if respelt else table}

    def rows(self):
        try:
            return sorted(Row(*row) for row in self.world.sql(self._database, f"select id, n, item from {self._table}"))
        except (sqlite3.OperationalError, psycopg.errors.UndefinedTable, duckdb.Error, pymysql.Error) as error:
            assert re.search("no such table|does not exist|doesn't exist", str(error))
            return None

    def drop(self):
        self.world.sql(self._database, f"drop table {self._table}")

    def empty(self):
        self.world.sql(self._database, f"delete from {self._table}")

    def add(self, row):
        """Add a row without pipecfg. Return False if that is not simple."""
        self.world.sql(
            self._database,
            f"create table if not exists {self._table} (id bigint{' unique' * (self.mode == 'upsert')}, n bigint, "
            "item text)",
            f"insert into {self._table} values ({row.id}, {row.n}, '{row.item}')",
        )
        return True


class Files:
    """A file, a folder or a Delta Lake table, on the disk or on S3."""

    def __init__(self, world, kind, name, mode, other):
        self.world, self.mode, self._in_store = world, mode, kind.startswith("s3 ")
        self.kind, self._layout = kind, kind.removeprefix("s3 ")
        suffix = {"csv": ".csv", "jsonl": ".jsonl", "parquet": ".parquet"}.get(self._layout, "")
        self.name = f"{'trial' if other else 'out'}/{name}{suffix}"
        self._files = fsspec.filesystem("s3" if self._in_store else "file", use_listings_cache=False)

    @property
    def _path(self):
        return (
            f"{self.world.bucket}/{self.world.name}/{self.name}"
            if self._in_store
            else f"{self.world.folder}/{self.name}"
        )

    def arguments(self, respelt=False):
        path = self._path if self._in_store else "./" * respelt + self.name
        options = {"delta": {"format": "delta"}, "partitions": {"partition_by": "item"}}.get(self._layout, {})
        return {"path": path + "/" * (self._layout == "folder"), **options}

    def _parts(self):
        return [path for path in self._files.find(self._path) if path.endswith(".parquet")]

    def rows(self):
        if not self._files.exists(self._path):
            return None
        if self._layout == "delta":
            if not DeltaTable.is_deltatable(self._path, self._storage):
                return None
            table = DeltaTable(self._path, storage_options=self._storage)
            return self._in_parquet(table.file_uris())
        if self._layout in ("csv", "jsonl"):
            lines = self._files.cat_file(self._path).decode().splitlines()
            records = csv.DictReader(lines) if self._layout == "csv" else map(json.loads, lines)
            return sorted(Row(int(record["id"]), int(record["n"]), record["item"]) for record in records)
        if self._in_store and self._layout != "parquet":  # asking finishes a write that was cut off
            mark_keeper(Location(f"{self._path}/", self.world.folder), WriteOptions(mode="append")).read()
        return self._in_parquet(self._parts())

    @property
    def _storage(self):
        return {"aws_allow_http": "true"} if self._in_store else None

    def _in_parquet(self, paths):
        rows = []
        for path in paths:
            item = path.partition("item=")[2].partition("/")[0]
            records = pl.read_parquet(io.BytesIO(self._files.cat_file(path))).to_dicts()
            rows += [Row(record["id"], record["n"], record.get("item", item)) for record in records]
        return sorted(rows)

    def drop(self):
        self._files.rm(self._path, recursive=True)

    def empty(self):
        if self._layout == "delta":
            DeltaTable(self._path, storage_options=self._storage).delete()
        elif self._layout == "parquet":
            pl.read_parquet(io.BytesIO(self._files.cat_file(self._path))).clear().write_parquet(empty := io.BytesIO())
            self._files.pipe_file(self._path, empty.getvalue())
        elif self._layout in ("csv", "jsonl"):
            self._files.pipe_file(self._path, b"id,n,item\n" * (self._layout == "csv"))
        else:
            for path in self._parts():
                self._files.rm_file(path)

    def add(self, row):
        if self._layout != "csv":
            return False
        text = self._files.cat_file(self._path).decode() if self._files.exists(self._path) else None
        if self._in_store and text and text.count("\n") < 2:  # in a store, that cannot be told from a new file
            return False
        if not self._in_store:
            self._files.makedirs(self._path.rpartition("/")[0], exist_ok=True)
        header = "id,n,item\n"
        self._files.pipe_file(self._path, f"{text or header}{row.id},{row.n},{row.item}\n".encode())
        return True
