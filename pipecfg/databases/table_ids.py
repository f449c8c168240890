"""Tells a table from a dropped one of its name, in a database whose catalog has no lasting id for it."""

import re
from abc import abstractmethod
from uuid import uuid4

from pipecfg.databases.writable import MARKS, Writable

# The id, and the name of the table that got it.
_TAG = re.compile(rf"'{MARKS} ([0-9a-f]{{32}}) ((?:[0-9a-f]{{2}})+)'")


class TaggedTables(Writable):
    """Keeps a table's id in a check that is always true, which follows a renamed table and is dropped with it.

    A table that cannot be given the check goes by its name.
    """

    @abstractmethod
    def definition(self, table: str) -> str:
        """Return a table's CREATE TABLE, which is empty for a view and for a table that is not there."""

    @abstractmethod
    def add_check(self, table: str, condition: str) -> None:
        """Give a table a check of this condition, if that can be done."""

    def table_id(self, table: str, *, create: bool) -> str | None:
        schema, name = self.unquote(table)
        for id, spelt in _TAG.findall(definition := self.definition(table)):
            first = bytes.fromhex(spelt).decode(errors="replace")
            is_copy = first.lower() != name.lower() and id in self.definition(self.qualified(schema, first))
            if not is_copy:
                return str(id)
        if not (create and definition):
            return super().table_id(table, create=False)
        self.add_check(table, f"'{MARKS} {uuid4().hex} {name.encode().hex()}' <> ''")
        return self.table_id(table, create=False)

    def copy_ids(self, table: str, copy: str) -> None:
        """Give a table's copy those of its checks that the copy has lost."""
        kept = self.definition(copy)
        for tag in {found[0] for found in _TAG.finditer(self.definition(table)) if found[0] not in kept}:
            self.add_check(copy, f"{tag} <> ''")

    def can_alter(self, table: str) -> bool:
        return bool(self.definition(table))
