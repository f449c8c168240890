"""One run's use of the cache: where the entries are, and what is said about each decision."""

import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from pipecfg.protocols import Table
from pipecfg.run.call import Action, Call
from pipecfg.run.events import NOT_CACHED, Event
from pipecfg.run.state import Run
from pipecfg.spec.model import JobSpec, StepSpec
from pipecfg.state.cache.digests import Uncacheable, digest, of_chunks
from pipecfg.state.cache.entries import Entries, Entry
from pipecfg.state.cache.libraries import Libraries, installed, loaded, version_of
from pipecfg.state.home import home_of

VERSIONS = "the version of pipecfg or Python"
MAX_NAMED = 3


class Cache:
    def __init__(self, session: Run, *, every_table: bool) -> None:
        self.session, self.entries = session, Entries(home_of(session.config.folder))
        self.every_table = every_table
        self.jobs: set[str] = set()  # whose tables are cached even without that
        self.refused: set[int] = set()  # the ids of steps and jobs with `cache: false`
        self.failures = self.writes = 0
        self.outdated: dict[str, str] = {}  # by key: why an entry that is there was not taken
        self.given: list[list[Table]] = []  # for each cached step that is running: the tables that functions got
        session.listeners.append(self)

    def before_step(self, event: Event) -> None:
        if self.given and isinstance(event.raw_input, Table) and not self.session.registry[event.step].standard:
            for tables in list(self.given):
                tables.append(event.raw_input)

    def on_error(self, _: Event) -> None:
        self.failures += 1

    def after_write(self, _: Event) -> None:
        self.writes += 1

    def around(self, action: Action, call: Call, wanted: bool) -> Any:
        from pipecfg.state.cache.steps import cached

        if wanted:
            return cached(self, action, call)
        self.refused.update(map(id, call.step.steps if isinstance(call.step, JobSpec) else [call.step]))
        return action(call)

    def compute(self, duties: Sequence[Any], memory: int | None) -> list[Any]:
        from pipecfg.state.cache.plans import Pass

        return Pass(self, duties, memory).results()

    @cached_property
    def versions(self) -> str:
        return digest(_own_source(), sys.version, *time.tzname)

    @cached_property
    def _libraries(self) -> Libraries:
        return installed()

    def key(self, *parts: str) -> str:
        return digest(self.versions, *parts)

    def get(self, key: str) -> Entry | None:
        entry = self.entries.get(key)
        for name, version in entry.body["libraries"].items() if entry else ():
            if version != version_of(name, self._libraries):
                self.outdated[key] = f"the version of {name} changed"
                return None
        return entry

    def put(self, key: str, step: StepSpec, body: dict[str, Any], tables: Sequence[bytes] = ()) -> None:
        about = {"config": self._config, "step": _title(step), "tables": len(tables)}
        libraries = {name: version_of(name, self._libraries) for name in loaded(self._libraries)}
        self.entries.put(key, Entry(about | body | {"libraries": libraries}, tables))

    def tell(self, step: StepSpec, *, hit: bool, reason: str) -> None:
        reason = self.session.environment.secrets.mask(reason)
        self.session.listeners.emit("on_cache", Event(step, hit=hit, reason=reason))

    def decline(self, step: StepSpec, why: object) -> None:
        self.tell(step, hit=False, reason=f"{NOT_CACHED}{why}")

    def changes(self, step: StepSpec, parts: Mapping[str, str], kind: str = "step") -> str:
        """How the parts of a key differ from those that this step had last time, which they replace."""
        mask = self.session.environment.secrets.mask
        now = {mask(name): part for name, part in parts.items()} | {VERSIONS: self.versions}
        slot = digest(str(self.session.config.folder), self._config, _title(step), str(self._place(step)), kind)
        last = self.entries.get(slot, "note")
        if last is None or last.body != now:
            with suppress(Uncacheable):
                self.entries.put(slot, Entry(now), "note")
        if last is None:
            return "it is not in the cache yet"
        changed = [name for name in now | last.body if now.get(name) != last.body.get(name)]
        more = f" and {len(changed) - MAX_NAMED} more" if len(changed) > MAX_NAMED else ""
        return f"{', '.join(changed[:MAX_NAMED])}{more} changed" if changed else "it has no sound entry"

    @property
    def _config(self) -> str:
        return Path(self.session.config.document.file).name

    def _place(self, step: StepSpec) -> int:
        """Among its job's steps of that name."""
        jobs = (job for job in self.session.config.jobs if job.name == step.job)
        alike = [each for job in jobs for each in job.steps if each.name == step.name]
        return next((place for place, each in enumerate(alike) if each is step), -1)


@cache
def _own_source() -> str:
    """A checkout changes without a new version."""
    return of_chunks(path.read_bytes() for path in sorted(Path(__file__).parents[2].rglob("*.py")))


def _title(step: StepSpec) -> str:
    return step.job if isinstance(step, JobSpec) else f"{step.job}: {step.name}"
