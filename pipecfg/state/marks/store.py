"""A mark as it is stored, and the marks that lie in the state folder since their targets cannot keep them.

A change to a mark's fields, or to the meaning of its progress, takes a new `MARK_VERSION` and a fixture.
"""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pipecfg.errors import DataError
from pipecfg.protocols import MarkMove
from pipecfg.storage.state_folder import create_home

MARK_VERSION = 1
FILE_VERSION = 3  # of marks.db. Its table `marks`, if it has one, is that of version 1
_SCHEMA = f"""
begin immediate;
create table if not exists target_marks (
    target text not null,
    id text not null,
    mark text not null,
    primary key (target, id)
);
pragma user_version = {FILE_VERSION};
commit;
"""


class DamagedMark(DataError):
    pass


@dataclass(frozen=True)
class Owner:
    """The source, the writing step and the loop items that a mark is for. Whatever may be private is a digest."""

    source: str  # for people
    place: str  # of the source, from the config's folder
    absolute_place: str
    settings: dict[str, str]  # the values that choose the source's rows, by their expressions
    items: list[str]  # one for each loop
    folder: str
    config: str
    job: str
    ordinal: int  # among the job's steps that bring this source to this target
    steps: str  # those that lead to the target
    part: str  # the schemas and tables that settings name in an `execute`


@dataclass(frozen=True)
class Mark:
    owner: Owner
    progress: dict[str, Any] | None = None
    count: int = 0  # of the rows or the files that the target has had
    moved: str = ""  # when, in UTC
    in_doubt: bool = False  # a run has begun to give the target more, and cannot tell how far it came

    def dump(self) -> str:
        return json.dumps({"version": MARK_VERSION, **vars(self), "owner": asdict(self.owner)}, separators=(",", ":"))

    @classmethod
    def load(cls, text: str, target: str) -> "Mark":
        try:
            fields = json.loads(text)
            if fields.pop("version") > MARK_VERSION:
                raise DataError(f"a mark of {target} is from a newer pipecfg, so nothing is loaded; upgrade this one")
            mark = cls(**fields | {"owner": Owner(**fields["owner"]), "progress": fields["progress"]})
            if not isinstance(mark.progress, dict | None):
                raise TypeError
        except (ValueError, TypeError, KeyError, AttributeError):
            raise DamagedMark(
                f"a mark of {target} cannot be read, so nothing is loaded. Restore it, or clear it with "
                "`pipecfg marks FILE --reset`, after which that target gets everything again"
            ) from None
        return mark


@dataclass(frozen=True)
class StateKeeper:
    """Keeps one target's marks in the state folder. Runs that share it take turns, so no move can be overtaken."""

    home: Path
    target: str
    may_move: bool = True  # if not, no mark of the target moves, wherever it lies

    def read(self) -> dict[str, str]:
        query = "select id, mark from target_marks where target = ?"
        return dict(select(self.home, "target_marks", query, self.target))

    def move(self, moves: Sequence[MarkMove]) -> None:
        if not self.may_move:
            return
        with _connect(self.home, writes=True) as connection:
            for id, _, after in moves:
                connection.execute("delete from target_marks where target = ? and id = ?", (self.target, id))
                if after is not None:
                    connection.execute("insert into target_marks values (?, ?, ?)", (self.target, id, after))


def select(home: Path, table: str, query: str, *values: object) -> list[Any]:
    """Return the rows of a query on a table of marks.db; none if there is no such table."""
    if not (home / "marks.db").exists():
        return []
    with _connect(home, writes=False) as connection:
        exists = connection.execute("select 1 from sqlite_master where name = ?", (table,)).fetchone()
        return connection.execute(query, values).fetchall() if exists else []


@contextmanager
def _connect(home: Path, *, writes: bool) -> Iterator[sqlite3.Connection]:
    path = home / "marks.db"
    try:
        if writes:
            (create_home(home) / path.name).touch(0o600)
        with closing(sqlite3.connect(path, timeout=60)) as connection:
            [version] = connection.execute("pragma user_version").fetchone()
            if version > FILE_VERSION:
                raise DataError(f"{path} is from a newer pipecfg, so nothing is loaded; upgrade this one")
            if writes and version < FILE_VERSION:
                connection.executescript(_SCHEMA)
            with connection:
                yield connection
    except sqlite3.Error as error:
        raise DataError(f"the marks in {path} cannot be used: {error}") from None
    except OSError as error:
        raise DataError(f"{home} cannot hold the marks: {error.strerror}; set PIPECFG_HOME") from None
