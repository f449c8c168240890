"""Five days of a warehouse, whose source is written to all the while.

Each of the writer's transactions changes every table, and counts itself in `clock`. So the copy's clock tells which
moment of the source all the other tables must show.
"""

import random
import signal
import subprocess
import sys
from collections import Counter
from datetime import datetime, timedelta
from decimal import Decimal
from threading import Event, Thread

import pytest
from sqlalchemy import NullPool, create_engine, text

from pipecfg.databases.database import parse_url

KEYED = [f"t{number}" for number in range(8)]  # the last has no cursor
TABLES = ["clock", "log", *KEYED]
START = datetime(2024, 1, 1)
CONFIG = """
environment: {shop: null, warehouse: null}
pipeline:
  - raw:
      - replicate: {from: "${shop}", to: "${warehouse}", schema: raw, cursor: stamp}
  - history:
      - read: {database: "${warehouse}", table: raw.t0}
      - write:
          {database: "${warehouse}", table: versions, mode: history, key: id, delete_missing: true, new_columns: add}
  - mart:
      - read: {database: "${warehouse}", query: "select count(*) as n, sum(amount) as total from raw.t1"}
      - write: {database: "${warehouse}", table: mart, mode: replace}
"""
# The run is killed when it has changed the fifth table's rows, before their commit.
KILLED_RUN = """
import os, signal, sys
from pipecfg import PipelineContext
from pipecfg.write.database_table import DatabaseTable

apply = DatabaseTable.apply

def apply_and_die(table, *arguments, **options):
    apply(table, *arguments, **options)
    if "raw.t2" in table.label:
        os.kill(os.getpid(), signal.SIGKILL)

DatabaseTable.apply = apply_and_die
PipelineContext(sys.argv[1], environment={"shop": sys.argv[2], "warehouse": sys.argv[3]}).execute()
"""


class Shop:
    """The source, and what each of its tables held after each transaction."""

    def __init__(self, database):
        self.engine, self.chance = create_engine(parse_url(database.url), poolclass=NullPool), random.Random(1)
        stamp = "datetime" if database.url.startswith("mysql") else "timestamp"
        rows = {id: (id, Decimal(id) / 4, START + timedelta(seconds=id)) for id in range(1200)}
        self.now, self.tables, self.log = START + timedelta(days=1), {name: dict(rows) for name in KEYED}, []
        with self.engine.begin() as connection:
            connection.execute(text("create table clock (tick integer)"))
            connection.execute(text("insert into clock values (0)"))
            connection.execute(text("create table log (tick integer)"))
            for name in KEYED:
                columns = f"id integer primary key, amount decimal(10,2), {cursor_of(name)} {stamp}"
                connection.execute(text(f"create table {name} ({columns})"))
                self._insert(connection, name, rows.values())
        self.moments = [self._moment()]

    def _moment(self):
        return {name: list(rows.values()) for name, rows in self.tables.items()} | {"log": list(self.log)}

    def _insert(self, connection, name, rows):
        statement = text(f"insert into {name} (id, amount, {cursor_of(name)}) values (:id, :amount, :stamp)")
        connection.execute(statement, [dict(zip(("id", "amount", "stamp"), row, strict=True)) for row in rows])

    def transact(self, connection):
        """In each table, edit a row, delete one, and add one that may carry a time long past."""
        tick = len(self.moments)
        self.now += timedelta(seconds=tick % 2)
        with connection.begin():
            for name, rows in self.tables.items():
                edited, deleted = self.chance.sample(list(rows), 2)
                rows[edited], added = (edited, rows[edited][1] + 1, self.now), 10_000 + tick
                rows[added] = (added, Decimal(tick), self.chance.choice([self.now, START, None]))
                del rows[deleted]
                edit = f"update {name} set amount = amount + 1, {cursor_of(name)} = :now where id = {edited}"
                connection.execute(text(edit), {"now": self.now})
                connection.execute(text(f"delete from {name} where id = {deleted}"))
                self._insert(connection, name, [rows[added]])
            self.log.append((tick % 3,))
            connection.execute(text(f"insert into log values ({tick % 3})"))
            connection.execute(text(f"update clock set tick = {tick}"))
            self.moments.append(self._moment())

    def keep_writing(self, stop):
        with self.engine.connect() as connection:
            while not stop.wait(0.15):
                self.transact(connection)


def cursor_of(table):
    return "seen" if table == KEYED[-1] else "stamp"


def rows_of(warehouse, table):
    return Counter(
        warehouse.sql(f"select {'tick' if table == 'log' else f'id, amount, {cursor_of(table)}'} from raw.{table}")
    )


@pytest.mark.slow
@pytest.mark.parametrize("target", ["duckdb", "postgres"])
@pytest.mark.parametrize("source", ["postgres", "mysql"])
def test_five_days(project, make_db, source, target):
    database, warehouse = make_db(source, "shop"), make_db(target, "warehouse")
    shop, config, versions, tick = Shop(database), project.write("days.yaml", CONFIG), set(), 0
    for day in range(1, 6):
        if day == 3:
            database.sql("alter table t0 add column note varchar(9) default 'new'")
        with shop.engine.connect() as connection:
            for _ in range(5):
                shop.transact(connection)
        if day == 4:
            killed = subprocess.run([sys.executable, "-c", KILLED_RUN, config, database.url, warehouse.url])
            assert killed.returncode == -signal.SIGKILL
            assert rows_of(warehouse, "t1") == Counter(shop.moments[-1]["t1"])
            assert rows_of(warehouse, "t2") == Counter(shop.moments[tick]["t2"])
        stop, before = Event(), len(shop.moments) - 1
        writer = Thread(target=shop.keep_writing, args=(stop,))
        writer.start()
        try:
            with project.context(CONFIG, environment={"shop": database.url, "warehouse": warehouse.url}) as pc:
                assert list(pc.execute()["raw"]["table"]) == TABLES
        finally:
            stop.set()
            writer.join()

        [(tick,)] = warehouse.sql("select tick from raw.clock")
        assert before <= tick < len(shop.moments) - 1, "the writer was to be active during the copy"
        moment = shop.moments[tick]
        for table in TABLES[1:]:
            assert rows_of(warehouse, table) == Counter(moment[table]), f"{table} on day {day}"
        assert day < 3 or warehouse.sql("select distinct note from raw.t0") == [("new",)]
        assert warehouse.sql("select n, total from mart") == [(len(moment["t1"]), sum(row[1] for row in moment["t1"]))]
        versions |= set(moment["t0"])
        assert set(warehouse.sql("select id, amount, stamp from versions")) == versions
        assert Counter(warehouse.sql("select id, amount, stamp from versions where valid_to is null")) == Counter(
            moment["t0"]
        )
