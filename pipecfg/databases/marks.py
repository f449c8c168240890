"""The table in which a database keeps the marks of its tables. Each schema that has such a table has its own."""

from collections.abc import Sequence

from sqlalchemy import (
    Column,
    ColumnElement,
    MetaData,
    String,
    Table,
    delete,
    insert,
    literal,
    quoted_name,
    select,
)
from sqlalchemy.schema import CreateTable

from pipecfg.databases.writable import MARKS, Writable
from pipecfg.errors import CannotKeepMarks, DataError
from pipecfg.protocols import MarkMove

REPLICA_MARK = "replicate"  # the id of the mark of a copy, which is no load's
NOTE = "note "  # starts the id of a row that is no mark
_NO_TABLE = "0"  # the target of the marks of statements


class Marks:
    """The marks of one table within a transaction. Those of statements have no table, and lie in the default schema."""

    def __init__(self, database: Writable, table: str | None) -> None:
        self._database, self._table = database, table
        self._schema = database.schema_of(table)
        self._name = f"{self._schema}.{MARKS}" if self._schema else MARKS
        self.rows = Table(
            MARKS,
            MetaData(),
            Column("target", database.table_id_type, primary_key=True),
            Column("id", String(255), primary_key=True),
            Column("mark", database.mark_type, nullable=False),
            schema=self._schema and quoted_name(database.quote_schema(self._schema), False),
        )

    def exist(self) -> bool:
        """Return whether the table of marks is there."""
        return self._database.has_table(self._schema, MARKS)

    def read(self) -> dict[str, str]:
        """Return the marks by id. Raise `CannotKeepMarks` if this role could not move them."""
        return {id: mark for id, mark in self.entries().items() if not id.startswith(NOTE)}

    def may_be_kept(self) -> bool:
        return not self._database.missing_grant(self._schema, exists=self.exist())

    def entries(self) -> dict[str, str]:
        """As `read`, but with the notes."""
        exist = self.exist()
        if grant := self._database.missing_grant(self._schema, exists=exist):
            create = " ".join(str(CreateTable(self.rows).compile(self._database.connection)).split())
            create = create.replace("( ", "(").replace(" )", ")")
            statements = grant if exist else f"{create}; {grant}"
            raise CannotKeepMarks(
                f"a load keeps its marks in the table {self._name}, which this role may not "
                f"{'use' if exist else 'create'}; have this run once: {statements}"
            )
        if not exist or (target := self._target()) is None:
            return {}
        query = select(self.rows.c.id, self.rows.c.mark).where(self._of(target))
        return {row.id: row.mark for row in self._database.connection.execute(query)}

    def are_moved(self, moves: Sequence[MarkMove]) -> bool:
        """Lock the marks, and return whether these moves have been made. Raise if others have."""
        locks = [self._database.find_table(self._table)[0]] if self._table else sorted(move.id for move in moves)
        for name in locks:
            self._database.lock_table(name)
        marks = self.read()
        if all(marks.get(move.id) == move.before for move in moves):
            return False
        if all(marks.get(move.id) == move.after for move in moves):
            return True
        raise self._overtaken()

    def move(self, moves: Sequence[MarkMove]) -> None:
        """Make the moves, if the marks are still those that the load has read."""
        if self.are_moved(moves):
            raise self._overtaken()
        if self.identify() is None:
            return  # a table that is not there has had nothing
        self.create()
        for move in moves:
            self.put(move.id, move.after)
        if any(move.before is None for move in moves) and (dropped := self._database.is_dropped_id("target")):
            self._database.execute(f"delete from {self._database.qualified(self._schema, MARKS)} where {dropped}")

    def put(self, id: str, mark: str | None) -> None:
        """Set a row of a table that has its id, or delete the row."""
        rows, execute, target = self.rows, self._database.connection.execute, self._target()
        is_it = self._of(target) & (rows.c.id == id)
        if mark is None:
            execute(delete(rows).where(is_it))
        elif execute(select(rows.c.id).where(is_it)).first():
            execute(rows.update().where(is_it).values(mark=mark))
        else:
            execute(insert(rows).values(target=target, id=id, mark=mark))

    def prepare(self) -> None:
        """Make the changes to definitions that a move needs, besides `create`."""
        self.identify()

    def has_own_id(self) -> bool:
        """Return whether more than its name tells the table from a dropped one."""
        by_name = Writable.table_id(self._database, self._database.find_table(str(self._table))[0], create=False)
        return self._target() not in (None, by_name)

    def identify(self) -> str | None:
        """Return the id of the table, if it is there. One without marks is given an id, if it needs one."""
        return self._target(create=not self.read())

    def create(self) -> None:
        """Create the table of marks, unless it is there."""
        if not self.exist():
            self._database.create_schema(self._schema)
            self._database.lock_table(self._database.qualified(self._schema, MARKS))
            if not self.exist():
                self._database.connection.execute(CreateTable(self.rows))

    def forget(self) -> None:
        """Before a table is created, delete what a dropped one has left, where only the name may tell a table."""
        database = self._database
        if not self._table or database.is_dropped_id("target") or not self.exist():
            return
        if not database.missing_grant(self._schema, exists=True):
            target = database.table_id(database.find_table(self._table)[0], create=False)
            database.connection.execute(delete(self.rows).where(self._of(target)))

    def _of(self, target: str | None) -> ColumnElement[bool]:
        return self.rows.c.target == literal(target, self.rows.c.target.type)

    def _target(self, *, create: bool = False) -> str | None:
        if not self._table:
            return _NO_TABLE
        table, exists = self._database.find_table(self._table)
        return self._database.table_id(table, create=create) if exists else None

    def _overtaken(self) -> DataError:
        target = f"the table '{self._table}'" if self._table else "the database"
        return DataError(
            f"the mark of {target} has changed since this run read it, as by another run or a dropped table, "
            "so nothing was written to it; run again"
        )
