"""The marks of statements, which count only as long as the tables that the statements fill have not been dropped.

Beside such a mark lies a note for each of those tables. A table that keeps earlier rows has the note among its own
marks too, where it goes with the table, so that one which is dropped and made anew is told from the first.
"""

from collections.abc import Sequence
from functools import cached_property

from xxhash import xxh64_hexdigest

from pipecfg.databases.marks import NOTE, Marks
from pipecfg.databases.writable import Writable
from pipecfg.errors import DataError
from pipecfg.protocols import FilledTable, MarkMove

_BY_NAME, _BY_ID = "name", "id"  # a note's text: how its table is known


class StatementMarks(Marks):
    def __init__(self, database: Writable, tables: Sequence[FilledTable]) -> None:
        super().__init__(database, None)
        self._tables = {table: Marks(database, table.name) for table in tables}

    def read(self) -> dict[str, str]:
        """Leave out each mark whose tables have all been dropped."""
        marks = super().read()
        return {id: mark for id, mark in marks.items() if not self._dropped.get(id) or self._left(id)}

    def are_moved(self, moves: Sequence[MarkMove]) -> bool:
        if super().are_moved(moves):
            return True
        for id in (move.id for move in moves if move.before and move.after and self._dropped.get(move.id)):
            dropped, left = (", ".join(f"'{name}'" for name in names) for names in (self._dropped[id], self._left(id)))
            raise DataError(
                f"the table {dropped} has been dropped and needs all rows again, but these statements also fill "
                f"{left}, which would get them twice; drop that too"
            )
        return False

    def prepare(self) -> None:
        for table, marks in self._tables.items():
            if table.keeps_rows and marks.may_be_kept() and marks.identify():
                marks.create()

    def move(self, moves: Sequence[MarkMove]) -> None:
        super().move(moves)
        if not self._database.commits_definitions:  # or else that was done before the statements
            self.prepare()
        for move in moves:
            for table, marks in self._tables.items():
                note, is_there = _note(move.id, table), move.after and self._database.find_table(table.name)[1]
                has_id = is_there and table.keeps_rows and marks.may_be_kept() and marks.exist() and marks.has_own_id()
                self.put(note, _BY_ID if has_id else _BY_NAME if is_there else None)
                if has_id:
                    marks.put(note, _BY_ID)

    @cached_property
    def _dropped(self) -> dict[str, list[str]]:
        """The tables that each mark has lost. They are looked up once, before the statements change any."""
        entries, found = self.entries(), dict[str, list[str]]()
        for table, marks in self._tables.items():
            is_there = self._database.find_table(table.name)[1]
            own = marks.entries() if marks.may_be_kept() else None
            for id in (id for id in entries if (_note(id, table) in entries)):
                is_other = entries[_note(id, table)] == _BY_ID and own is not None and _note(id, table) not in own
                if not is_there or (is_other and table.keeps_rows):
                    found.setdefault(id, []).append(table.name)
        return found

    def _left(self, id: str) -> list[str]:
        """Return the tables that still have the rows which a mark has had."""
        entries = self.entries()
        noted = (table.name for table in self._tables if table.keeps_rows and _note(id, table) in entries)
        return [name for name in noted if name not in self._dropped.get(id, ())]


def _note(id: str, table: FilledTable) -> str:
    return f"{NOTE}{id} {xxh64_hexdigest(table.name.casefold().encode())}"
