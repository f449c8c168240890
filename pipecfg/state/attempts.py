"""Decides what a call of `execute` has to run: a new run, a load, or the rest of a failed run."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from datetime import date, datetime
from pathlib import Path
from typing import NamedTuple

from pipecfg.bind.pipeline import BoundStep, CompiledPipeline, Selection, retried_steps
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
        self._supersede(pipeline := whole.select(selection))
        if not (journal := self._new_journal(run, pipeline, selection, input)):
            return self.start_unrecorded(run, whole, pipeline, input)
        journal.attach(run, whole)
        return self._execute(journal, run, pipeline, input)

    def _new_journal(self, run: Run, pipeline: CompiledPipeline, selection: Selection, input: object) -> Journal | None:
        identity = run.environment.identity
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
            return None
        given = {"settings": _settings_digest(journal, self.settings), "input": _input_digest(journal, input)}
        journal.add({"kind": "start", "job": None, **given})
        return journal

    def start_unrecorded(self, run: Run, whole: CompiledPipeline, pipeline: CompiledPipeline, input: object) -> None:
        """Carry out a run that cannot be resumed. A write that it tries again still takes effect once."""
        if any(retried_steps(pipeline)):
            Journal(NoFile(), {"token": os.urandom(8).hex()}, []).attach(run, whole)
        self.execute(run, pipeline, input)

    def load(
        self,
        run: Run,
        whole: CompiledPipeline,
        pipeline: CompiledPipeline,
        input: object,
        resume: bool | str,
        recorded: Selection | None = None,
    ) -> None:
        """Carry out a run that has incremental steps. Its targets know what they lack, so no write is recorded.

        If it keeps going and its selection is to be `recorded`, a resume leaves out the other jobs that have succeeded.
        """
        from pipecfg.state.marks.loads import Load
        from pipecfg.state.marks.locks import target_locks
        from pipecfg.state.marks.passes import Pass
        from pipecfg.state.marks.routes import Routes

        routes = Routes(whole)
        with target_locks(run, routes, pipeline) if run.host.moves_marks else nullcontext():
            journal = self._failed_load(recorded, input) if resume and recorded else None
            if run.host.moves_marks:
                self._supersede(pipeline)
            if recorded and pipeline.keeps_going:
                journal = journal or self._new_journal(run, pipeline, recorded, input)
            with _until_success(journal) if journal else nullcontext():
                if journal:
                    journal.attach(run, whole)
                    run.journal = None  # it only listens for the jobs that succeed
                    loading = [step for step, sources in routes.sources.items() if sources or step.is_incremental]
                    pipeline = pipeline.finishing({*_part_of(loading, pipeline), *journal.unfinished_jobs(pipeline)})
                run.loads = Pass(Load(run, routes, pipeline, repeats=resume == "repeat"))
                self.start_unrecorded(run, whole, pipeline, input)

    def _failed_load(self, selection: Selection, input: object) -> Journal | None:
        """Return the journal of the latest failed run that was given the same. It stays open, and so locked."""
        for file, (header, *records) in dead_journals(self._home, self.config.key):
            start = _start(journal := Journal(file, header, records))
            is_same = start.get("settings") == _settings_digest(journal, self.settings)
            is_same &= start.get("input") == _input_digest(journal, input) and _selection(journal) == selection
            if is_same and header["folder"] in (None, str(self.config.folder)):
                return journal
            file.close()
        return None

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
        with _until_success(journal):
            self.execute(run, pipeline, input)

    @contextmanager
    def _dead_journals(self, *, repeat: bool = False) -> Iterator[list[Journal]]:
        with ExitStack() as opened:
            journals = []
            for file, (header, *records) in dead_journals(self._home, self.config.key):
                opened.callback(file.close)
                if header["folder"] in (None, str(self.config.folder)):
                    journals.append(Journal(file, header, records, repeat=repeat))
            yield journals


def _part_of(loading: list[BoundStep], pipeline: CompiledPipeline) -> Iterator[str]:
    """Yield the jobs that run whenever these steps do: their own, those that reset their places, and any `stop`."""
    from pipecfg.run.waits import rewrites

    yield from (step.spec.job for step in loading)
    yield from (job.name for job in pipeline.jobs.values() if job.may_stop or rewrites(job, loading))


@contextmanager
def _until_success(journal: Journal) -> Iterator[None]:
    """Keep the journal unless the block succeeds."""
    try:
        yield
        journal.file.remove()
    except BaseException:
        journal.note_failure()
        raise
    finally:
        journal.file.close()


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
