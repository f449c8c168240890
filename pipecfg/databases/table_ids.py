"""Tells a table from a dropped one of its name, in a database whose catalog has no lasting id for it."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from uuid import uuid4

from pipecfg.databases.writable import MARKS, Writable
from pipecfg.errors import DataError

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

    def tables_with(self, schema: str | None, text: str) -> Sequence[str]:
        """Return the tables with this text in a check, in a database that copies a table's checks."""
        return ()

    def tag(self, table: str) -> re.Match[str] | None:
        """Return the table's last tag. An earlier one has come from the table that it is a copy of."""
        return [None, *_TAG.finditer(self.definition(table))][-1]

    def table_id(self, table: str, *, create: bool) -> str | None:
        if (tag := self.tag(table)) and not self._is_copy(table, tag[1], bytes.fromhex(tag[2]).decode()):
            return tag[1]
        if not (create and self.definition(table)):
            return super().table_id(table, create=False)
        self.add_check(table, f"'{MARKS} {uuid4().hex} {self.unquote(table)[1].encode().hex()}' <> ''")
        return self.table_id(table, create=False)

    def _is_copy(self, table: str, id: str, first_name: str) -> bool:
        """Return whether an id belongs to another table. Raise if that cannot be told."""
        schema, name = self.unquote(table)
        if name == first_name:
            return False
        tags = {other: self.tag(self.qualified(schema, other)) for other in {first_name, *self.tables_with(schema, id)}}
        others = {other for other, tag in tags.items() if tag and tag[1] == id and other.lower() != name.lower()}
        if others and first_name not in others:
            raise DataError(
                f"'{name}' and '{min(others)}' both have the marks of a table that was called '{first_name}'; "
                f"drop the checks that say {MARKS} from the one that is a copy"
            )
        return bool(others)

    def can_alter(self, table: str) -> bool:
        return bool(self.definition(table))
