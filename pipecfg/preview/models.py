"""A database resource in a rehearsal. Its models' tables are made in a copy, where `insert` gives rows their ids."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from sqlalchemy import Engine

from pipecfg.databases.read import read_database
from pipecfg.databases.resource import DatabaseResource
from pipecfg.databases.writable import writable_transaction
from pipecfg.formats.options import WriteOptions
from pipecfg.preview.copies import database_file
from pipecfg.preview.server_tables import ServerTable
from pipecfg.storage.locations import Location


class ResourceStandIn(DatabaseResource):
    """Has the real URL, by which marks are found. A function gets the copy, unless the database is a server's."""

    def __init__(
        self, real: DatabaseResource, folder: Path, on_copy: Callable[[Location, DatabaseResource], DatabaseResource]
    ) -> None:
        super().__init__(real.url, folder, real.models)
        self._location, self._on_copy = Location(real.url, folder, True, "database"), on_copy
        self._copy: DatabaseResource | None = None

    def __exit__(self, *exc_info: object) -> None:
        super().__exit__(*exc_info)
        if self._copy:
            self._copy.__exit__(*exc_info)

    @property
    def engine(self) -> Engine:
        if not database_file(self._location):
            return super().engine
        self._copy = self._on_copy(self._location, self)
        return self._copy.engine

    def insert(self, model: str, rows: Any, *_: Any, **__: Any) -> list[int]:
        return self._on_copy(self._location, self).insert(model, rows)


def continue_ids(copy: Location, table: ServerTable) -> None:
    """Have the empty copy of a model's table give ids above those of the server's."""
    highest = table.rows["id"].max() if "id" in table.rows.columns else None
    with writable_transaction(copy.text, copy.folder) as database:
        database.execute("delete from sqlite_sequence where name = ?", copy.table)
        database.execute("insert into sqlite_sequence values (?, ?)", copy.table, highest or 0)


def move_rows(copy: Location, table: ServerTable) -> None:
    """Move the rows that have been inserted into the copy to the server's table in memory."""
    table.write(read_database(copy.text, copy.folder, copy.table, None).collect(), WriteOptions(mode="append"))
    with writable_transaction(copy.text, copy.folder) as database:
        database.execute(f"delete from {database.find_table(str(copy.table))[0]}")
