"""Makes the loads of different runs wait for one another where they share a target, or a file that takes one writer."""

import fcntl
import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path

from pipecfg.bind.pipeline import CompiledPipeline
from pipecfg.run.state import Run
from pipecfg.run.waits import is_database_file
from pipecfg.state.journal.definitions import digest, plain
from pipecfg.state.marks.routes import Routes, effects_in
from pipecfg.storage.state_folder import create_home, home_of

MAX_LOCKS = 100  # each is an open file. A run that needs more takes its whole config's
_RETRY_AFTER = 0.05  # seconds. Unlike a blocking call, this lets Ctrl-C and a timeout reach any thread

_held: ContextVar[frozenset[Path]] = ContextVar("held", default=frozenset())  # by the runs that this one is a step of


@contextmanager
def config_lock(home: Path, config: str, *, shared: bool = False) -> Iterator[None]:
    """Keep all other loads of a config waiting within the block. One that is `shared` lets others like it pass."""
    with _lock(home, config, "this pipeline", fcntl.LOCK_SH if shared else fcntl.LOCK_EX):
        yield


@contextmanager
def target_locks(run: Run, routes: Routes, selected: CompiledPipeline) -> Iterator[None]:
    """Hold the lock of each target of the selected jobs. All runs take them in one order, so none blocks another."""
    home, labels = home_of(run.config.folder), _lock_names(run, routes, selected)
    with ExitStack() as locks:
        locks.enter_context(config_lock(home, run.config.key, shared=len(labels) <= MAX_LOCKS))
        for name in sorted(labels) if len(labels) <= MAX_LOCKS else ():
            locks.enter_context(_lock(home, name, run.environment.secrets.mask(labels[name]), fcntl.LOCK_EX))
        yield


def _lock_names(run: Run, routes: Routes, selected: CompiledPipeline) -> Mapping[str, str]:
    """Return the name of each lock, with what it guards. A job's lock stands for targets without a fixed name."""
    active = selected.jobs.keys() - selected.muted
    targets = [target for target in routes.leads if target.spec.job in active]
    writers = [step for target in targets for part in (target, *routes.staging[target]) for step in effects_in(part)]
    jobs = {step.spec.job for step in (*targets, *routes.unmarked) if step.spec.job in active}
    jobs |= {source.spec.job for source in selected.incremental_steps if not routes.targets_of(source)}
    settings = plain(dict(run.environment.overrides)) if run.outer_job else ""  # a loop may run one config many times
    names = {f"{run.config.key} {job} {settings}": f"job '{job}'" for job in jobs}
    for step in writers:
        for place in (place for place in step.touched if place.writes and place.known):
            if is_database_file(place):
                names[place.identity] = place.database
            elif place.kind == "database" or "mode" in step.arguments:
                names[f"{place.identity} {(place.table or '').casefold()}"] = (
                    str(place) if place.table or place.kind != "database" else place.database
                )
    return names


@contextmanager
def _lock(home: Path, name: str, label: str, kind: int) -> Iterator[None]:
    path = home / f"marks-{digest(name)}.lock"
    try:
        file = None if path in _held.get() else (create_home(home) / path.name).open("a+")
    except OSError:  # a target that keeps its own marks refuses a run that another has overtaken
        file = None
    if file is None:
        yield
        return
    with file:
        is_announced = False
        while True:
            try:
                fcntl.flock(file, kind | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if not is_announced:
                    logging.getLogger("pipecfg").warning(f"waiting for another run, which uses {label}")
                is_announced = True
                time.sleep(_RETRY_AFTER)
        token = _held.set(_held.get() | {path})
        try:
            yield
        finally:
            _held.reset(token)
