"""Decides what a call of `execute` has to run: a new run, a load, or the rest of a failed run."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from datetime import date, datetime
from pathlib import Path
from typing import NamedTuple

from pipecfg.bind.pipeline import CompiledPipeline, Selection, retried_steps
from pipecfg.bind.scope import RunIdentity
from pipecfg.errors import CannotResume, ConfigError
from pipecfg.run.state import Run
from pipecfg.security.redaction import Secrets
from pipecfg.spec.model import Config
from pipecfg.state.journal.definitions import digest
from pipecfg.state.journal.files import JournalFile, NoFile, Record, dead_journals, serialized
from pipecfg.state.journal.journal import Journal
from pipecfg.storage.state_folder import home_of


class Attempts(NamedTuple):
    config: Config
    settings: Mapping[str, object]  # the environment values that the caller has set
    # Gives a run that carries on the failed one of that identity, with its whole pipeline.
    prepare: Callable[[object, Selection, RunIdentity], tuple[Run, CompiledPipeline]]
    execute: Callable[[Run, CompiledPipeline, object], None]

    @property
    def _home(self) -> Path:
        return home_of(self.config.folder)

    def start(self, run: Run, whole: CompiledPipeline, selection: Selection, input: object) -> None:
        """Carry out a new run that can be resumed."""
        pipeline, identity = whole.select(selection), run.environment.identity
        self._supersede(pipeline)
        header = {
            "config": self.config.key,
            "folder": str(self.config.folder) if os.environ.get("PIPECFG_HOME") else None,
            "token": os.urandom(8).hex(),
            "selection": selection,
            "jobs": list(pipeline.jobs),
            "identity": [identity.id, identity.started.isoformat(), identity.today.isoformat()],
        }
        try:
            journal = Journal(JournalFile.create(self._home, header), header, [])
        except OSError:  # as without history, which has the same folder and says so
            return self.start_unrecorded(run, whole, pipeline, input)
        given = {"settings": _settings_digest(journal, self.settings), "input": _input_digest(journal, input)}
        journal.add({"kind": "start", "job": None, **given})
        journal.attach(run, whole)
        return self._execute(journal, run, pipeline, input)

    def start_unrecorded(self, run: Run, whole: CompiledPipeline, pipeline: CompiledPipeline, input: object) -> None:
        """Carry out a run that cannot be resumed. A write that it tries again still takes effect once."""
        if any(retried_steps(pipeline)):
            Journal(NoFile(), {"token": os.urandom(8).hex()}, []).attach(run, whole)
        self.execute(run, pipeline, input)

    def load(self, run: Run, whole: CompiledPipeline, pipeline: CompiledPipeline, input: object, repeat: bool) -> None:
        """Carry out a run that has incremental steps. Its targets know what they lack, so it needs no journal."""
        from pipecfg.state.marks.loads import Load
        from pipecfg.state.marks.locks import target_locks
        from pipecfg.state.marks.passes import Pass
        from pipecfg.state.marks.routes import Routes

        routes = Routes(whole)
        with target_locks(run, routes, pipeline) if run.host.moves_marks else nullcontext():
            if run.host.moves_marks:
                self._supersede(pipeline)
            run.loads = Pass(Load(run, routes, pipeline, repeats=repeat))
            self.start_unrecorded(run, whole, pipeline, input)

    def resume(self, input: object, selection: Selection, *, repeat: bool) -> None:
        """Finish the latest failed run; if jobs are selected, the latest one of those jobs."""
        with self._dead_journals(repeat=repeat) as journals:
            journal = next(
                (failed for failed in journals if selection.jobs is None or _selection(failed) == selection), None
            )
            if journal is None:
                raise ConfigError([self.config.document.fault(None, "there is no failed run to resume")])
            id, started, today = journal.header["identity"]
            identity = RunIdentity(id, datetime.fromisoformat(started), date.fromisoformat(today))
            run, whole = self.prepare(input, _selection(journal), identity)
            if (start := _start(journal)) and start["settings"] != _settings_digest(journal, self.settings):
                raise CannotResume("the failed run had another environment; give the same --set and --env-file")
            if start and start["input"] != _input_digest(journal, input):
                raise CannotResume("the failed run had another input; give the same one")
            selected = whole.select(_selection(journal))
            selected.raise_faults()
            journal.attach(run, whole)
            pipeline = selected.remaining(journal.unfinished_jobs(selected))
            pipeline.raise_faults(*pipeline.missing_for_run)
            journal.verify_files(pipeline)
            self._execute(journal, run, pipeline, input)

    def _supersede(self, pipeline: CompiledPipeline) -> None:
        """Give up the failed runs of which this one takes the place."""
        # They may be another user's, read-only or damaged.
        with suppress(OSError, ValueError), self._dead_journals() as journals:
            for journal in journals:
                if not pipeline.jobs.keys().isdisjoint(journal.header["jobs"]):
                    journal.file.remove()

    def _execute(self, journal: Journal, run: Run, pipeline: CompiledPipeline, input: object) -> None:
        try:
            self.execute(run, pipeline, input)
            journal.file.remove()
        except BaseException:
            journal.note_failure()
            raise
        finally:
            journal.file.close()

    @contextmanager
    def _dead_journals(self, *, repeat: bool = False) -> Iterator[list[Journal]]:
        with ExitStack() as opened:
            journals = []
            for file, (header, *records) in dead_journals(self._home, self.config.key):
                opened.callback(file.close)
                if header["folder"] in (None, str(self.config.folder)):
                    journals.append(Journal(file, header, records, repeat=repeat))
            yield journals


def _selection(journal: Journal) -> Selection:
    jobs, only = journal.header["selection"]
    return Selection(None if jobs is None else tuple(jobs), only)


def _start(journal: Journal) -> Record:
    return next((record for record in journal.records if record["kind"] == "start"), {})


def _settings_digest(journal: Journal, settings: Mapping[str, object]) -> str:
    return digest(repr([journal.header["token"], sorted(settings.items(), key=lambda entry: entry[0])]))


def _input_digest(journal: Journal, input: object) -> str:
    content = None if input is None else serialized(input, Secrets()) or type(input).__name__
    return digest(repr([journal.header["token"], content]))
