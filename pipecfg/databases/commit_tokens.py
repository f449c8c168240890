"""Commits a change to a database once: with the marks that it moves, or with a proof that a later try can ask for."""

import json
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

from sqlalchemy import delete, insert, select

from pipecfg.databases.marks import REPLICA_MARK, Marks
from pipecfg.databases.statement_marks import StatementMarks
from pipecfg.databases.writable import Writable, writable_transaction
from pipecfg.errors import DataError, NotFound
from pipecfg.protocols import CommitToken, FilledTable, MarkMove

_OLD_TABLE = "pipecfg_loads"  # in which version 0.2.0 noted each commit of a load
_COMMIT = "commit"  # the target of a row in the table of marks that proves a commit
_DAY = 86_400
_KEPT = 30 * _DAY  # such a row, and those of 0.2.0
Change = Callable[[Writable], Any]


@dataclass(frozen=True)
class Destination:
    """A table, or the whole database for statements. It keeps its own marks."""

    url: str
    folder: Path
    table: str | None
    filled: tuple[FilledTable, ...] = ()  # by the statements

    def _marks(self, database: Writable) -> Marks:
        return StatementMarks(database, self.filled) if self.filled else Marks(database, self.table)

    def read(self) -> dict[str, str]:
        """Return the marks by id."""
        try:
            with writable_transaction(self.url, self.folder, writes=False) as database:
                return {id: mark for id, mark in self._marks(database).read().items() if id != REPLICA_MARK}
        except NotFound:  # a database's file
            return {}

    def move(self, moves: Sequence[MarkMove]) -> None:
        if moves:
            self.commit(lambda database: None, moves)

    def commit_once(self, change: Change, moves: Sequence[MarkMove], commit_token: CommitToken | None) -> Any:
        """As `commit`, for a step that has no sink to ask whether an earlier try has taken effect."""
        if moves or not (commit_token and commit_token.must_prove):
            return self.commit(change, moves)
        if (earlier := commit_token.earlier_value) is not None:
            if committed := self.was_committed(commit_token.id, earlier):
                return json.loads(earlier)["result"]
            if committed is None:
                commit_token.refuse_unless_repeated()
        return self.commit(change, (), commit_token)

    def commit(self, change: Change, moves: Sequence[MarkMove] = (), commit_token: CommitToken | None = None) -> Any:
        """Make a change and move marks in one transaction. Return the change's result, which must suit JSON.

        If the marks have been moved, so has the change been made, and the result is None.
        """
        token_id, token_value, is_sent = commit_token.id if commit_token else uuid4().hex, "", False
        try:
            with writable_transaction(self.url, self.folder) as database:
                marks = self._marks(database) if moves else None  # before statements change the default schema
                if marks and marks.are_moved(moves):
                    return None
                must_prove = bool(commit_token and commit_token.must_prove)
                if database.commits_definitions and (marks or must_prove):  # later, they would commit the rows
                    Marks(database, self.table).create()
                    if marks:
                        marks.prepare()
                result = change(database)
                if marks:
                    marks.move(moves)
                else:
                    proof = self._proof(database, token_id, may_add_row=must_prove)
                    token_value = json.dumps({**proof, "result": result})
                    if commit_token:
                        commit_token.begin(token_value)
                is_sent = True
        except DataError as error:
            if not is_sent:
                raise
            committed = None
            with suppress(DataError):  # a deferred constraint may have refused the commit, or only its answer be lost
                committed = self._are_moved(moves) if moves else self.was_committed(token_id, token_value)
            if committed is False and commit_token:
                commit_token.failed()
            if not committed:
                error.may_have_acted = committed is None and not _is_bare(token_value)
                raise
        return result

    def _are_moved(self, moves: Sequence[MarkMove]) -> bool:
        with writable_transaction(self.url, self.folder) as database:
            return self._marks(database).are_moved(moves)

    def _proof(self, database: Writable, token_id: str, *, may_add_row: bool) -> dict[str, object]:
        """Return what will tell whether the transaction was committed. It takes a row only where nothing else does."""
        if transaction_id := database.transaction_id():
            database.lock_table(token_id)
            return {"transaction": transaction_id}
        if not may_add_row:
            return {}
        database.lock_table(token_id)
        marks, now = Marks(database, self.table), int(time.time())
        marks.create()
        rows, execute = marks.rows, database.connection.execute
        is_over = (rows.c.mark < str(now - _KEPT)) | (rows.c.id == token_id)
        execute(delete(rows).where(rows.c.target == _COMMIT, is_over))
        execute(insert(rows).values(target=_COMMIT, id=token_id, mark=str(now)))
        return {"noted": now}

    def was_committed(self, token_id: str, token_value: str) -> bool | None:
        """Return whether the commit that gave this value to a token took place; None if that cannot be told.

        The value may be one that version 0.2.0 gave.
        """
        if _is_bare(token_value):
            return None
        proof = json.loads(token_value)
        with writable_transaction(self.url, self.folder) as database:
            database.lock_table(token_id)  # a dead run's commit may still be on its way
            if "transaction" in proof:
                return database.was_committed(proof["transaction"])
            noted = int(proof.get("noted") or proof["at"])
            if (self._has_proof if "noted" in proof else self._has_old_proof)(database, token_id, noted):
                return True
        return False if time.time() < noted + _KEPT - _DAY else None

    def _has_proof(self, database: Writable, token_id: str, noted: int) -> bool:
        marks = Marks(database, self.table)
        rows = marks.rows.c
        query = select(rows.id).where(rows.target == _COMMIT, rows.id == token_id, rows.mark == str(noted))
        return marks.exist() and bool(database.connection.execute(query).first())

    def _has_old_proof(self, database: Writable, token_id: str, noted: int) -> bool:
        schema, _ = database.split_name(self.table or "")
        loads, exists = database.find_table(f"{schema}.{_OLD_TABLE}" if schema else _OLD_TABLE)
        return exists and token_id in database.execute(f"select id from {loads} where noted = {noted}").scalars().all()


def _is_bare(token_value: str) -> bool:
    """Return whether a token's value holds no proof."""
    return not json.loads(token_value or "{}").keys() - {"result"}
