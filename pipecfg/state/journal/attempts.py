"""Decides what a call of `execute` has to run: a new run, the rest of a failed one, or both."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from datetime import date, datetime
from pathlib import Path
from typing import NamedTuple

from pipecfg.bind.pipeline import CompiledPipeline, Selection
from pipecfg.bind.scope import RunIdentity
from pipecfg.errors import CannotResume, ConfigError
from pipecfg.run.state import Run
from pipecfg.security.redaction import Secrets
from pipecfg.spec.model import Config
from pipecfg.state.home import home_of
from pipecfg.state.journal.definitions import digest
from pipecfg.state.journal.files import JournalFile, Record, dead_journals
from pipecfg.state.journal.journal import Journal, serialized

log = logging.getLogger("pipecfg")


class Attempts(NamedTuple):
    config: Config
    # Gives a run that carries on the failed one of that identity, with its whole pipeline.
    prepare: Callable[[object, Selection, RunIdentity], tuple[Run, CompiledPipeline]]
    execute: Callable[[Run, CompiledPipeline, object], None]

    @property
    def _home(self) -> Path:
        return home_of(self.config.folder)

    def resume(self, input: object, selection: Selection, *, repeat: bool) -> None:
        """Finish the latest failed run; if jobs are selected, the latest one of those jobs."""
        with self._dead_journals(repeat=repeat) as journals:
            journal = next((each for each in journals if selection.jobs is None or _selection(each) == selection), None)
            if journal is None:
                raise ConfigError([self.config.document.fault(None, "there is no failed run to resume")])
            with self._loads_lock(needed=journal.is_load):
                self._finish(journal, input)

    def start(self, run: Run, whole: CompiledPipeline, selection: Selection, input: object) -> None:
        """Carry out a new run. An incremental one first finishes the load that a failed run has begun."""
        pipeline = whole.select(selection)
        loads = []
        if pipeline.incremental_steps:
            from pipecfg.state.marks.identity import loads_of

            loads = loads_of(run, pipeline)
        with self._loads_lock(needed=bool(loads)):
            # Only a load depends on earlier journals; these may be another user's, read-only or damaged.
            with nullcontext() if loads else suppress(OSError, ValueError), self._dead_journals() as journals:
                for journal in journals:
                    self._settle(journal, pipeline, loads, input)
            identity, shares_home = run.environment.identity, bool(os.environ.get("PIPECFG_HOME"))
            header = {
                "config": self.config.key,
                "folder": str(self.config.folder) if shares_home else None,
                "token": os.urandom(8).hex(),
                "selection": selection,
                "jobs": list(pipeline.jobs),
                "loads": loads,
                "identity": [identity.id, identity.started.isoformat(), identity.today.isoformat()],
            }
            try:
                file = JournalFile.create(self._home, header)
            except OSError as error:
                if loads:
                    raise CannotResume(
                        f"{self._home} cannot hold the marks: {error.strerror}; set PIPECFG_HOME"
                    ) from None
                self.execute(run, pipeline, input)  # as without history, which has the same folder and says so
                return
            journal = Journal(file, header, [])
            kept = journal.keep(input, run.environment.secrets) if loads else {}
            journal.add({"kind": "start", "job": None, **_given(run, journal, input), **kept})
            journal.attach(run, whole)
            self._execute(journal, run, pipeline, input)

    def _settle(self, journal: Journal, pipeline: CompiledPipeline, loads: list[Record], input: object) -> None:
        """Deal with a failed run before a new one starts."""
        theirs = journal.header["loads"]
        if not (journal.is_load and journal.has_acted):
            if theirs == loads and not pipeline.jobs.keys().isdisjoint(journal.header["jobs"]):
                journal.file.remove()  # this run takes its place
        elif theirs == loads:
            log.warning(f"finishing the load that the run of {journal.header['identity'][1]} began")
            self._finish(journal, input, same_settings=False)
        elif shared := _appends(theirs) & _appends(loads):
            raise CannotResume(
                f"a failed run with other jobs or targets was appending to {min(shared)}. "
                "Finish it with --resume, or give it up with `pipecfg marks FILE --abandon`"
            )

    def _finish(self, journal: Journal, input: object, *, same_settings: bool = True) -> None:
        id, started, today = journal.header["identity"]
        identity = RunIdentity(id, datetime.fromisoformat(started), date.fromisoformat(today))
        selection = _selection(journal)
        start = next((each for each in journal.records if each["kind"] == "start"), {})
        has_own_input = "output" in start and not same_settings  # the new run's, as from a trigger, is not for this one
        input = journal.restore(start) if has_own_input else input
        run, whole = self.prepare(input, selection, identity)
        given = _given(run, journal, input)
        if start and same_settings and start["settings"] != given["settings"]:
            raise CannotResume("the failed run had another environment; give the same --set and --env-file")
        if start and not has_own_input and start["input"] != given["input"]:
            raise CannotResume("the failed run had another input; give the same one")
        selected = whole.select(selection)
        selected.raise_faults()
        journal.attach(run, whole)
        pipeline = selected.remaining(journal.unfinished_jobs(selected))
        pipeline.raise_faults(*pipeline.missing)
        journal.verify_files(pipeline)
        self._execute(journal, run, pipeline, input, selected)

    def _execute(
        self,
        journal: Journal,
        run: Run,
        pipeline: CompiledPipeline,
        input: object,
        selected: CompiledPipeline | None = None,
    ) -> None:
        try:
            if journal.is_load:
                from pipecfg.state.marks.loads import Loads

                run.loads = Loads(run, selected or pipeline, journal)
            self.execute(run, pipeline, input)
            journal.file.remove()
        finally:
            journal.file.close()

    @contextmanager
    def _dead_journals(self, *, repeat: bool = False) -> Iterator[list[Journal]]:
        with ExitStack() as opened:
            journals = []
            for file, (header, *records) in dead_journals(self._home, self.config.key):
                opened.callback(file.close)
                if header["loads"] or header["folder"] in (None, str(self.config.folder)):
                    journals.append(Journal(file, header, records, repeat=repeat))
            yield journals

    def _loads_lock(self, *, needed: bool) -> AbstractContextManager[None]:
        if not needed:
            return nullcontext()
        from pipecfg.state.marks.store import taking_turns

        return taking_turns(self._home, self.config.key)


def _selection(journal: Journal) -> Selection:
    jobs, only = journal.header["selection"]
    return Selection(None if jobs is None else tuple(jobs), only)


def _given(run: Run, journal: Journal, input: object) -> Record:
    """Return digests of what the caller gave. The values are not kept, since one may turn out to be a secret."""
    salt, overrides = journal.header["token"], sorted(run.environment.overrides.items(), key=lambda each: each[0])
    content = None if input is None else serialized(input, Secrets()) or type(input).__name__
    return {"settings": digest(repr([salt, overrides])), "input": digest(repr([salt, content]))}


def _appends(loads: list[Record]) -> set[str]:
    return {target for load in loads for target in load["appends"]}
