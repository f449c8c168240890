"""What the steps of one run share."""

from collections.abc import Callable, Container, Mapping, MutableMapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from pipecfg.bind.registry import Registry
from pipecfg.bind.scope import Environment
from pipecfg.protocols import Engine, PendingWork, Rejects, Table
from pipecfg.run.events import Listeners
from pipecfg.run.resources import Resources
from pipecfg.spec.model import Config, StepSpec

ticket = count(1).__next__  # tells which of two things came first, across threads and nested pipelines


@dataclass
class Rejected:
    name: str
    table: Table
    step: StepSpec
    by: Rejects
    rows: int = 0
    kept: int = 0


@dataclass
class Run:
    config: Config
    registry: Registry
    environment: Environment
    resources: Resources
    nested: Callable[..., object]  # checks or runs another config as a step
    listeners: Listeners = field(default_factory=Listeners)
    pending: PendingWork = field(default_factory=PendingWork)
    engine: Engine | None = None  # that of the command, the program or an outer pipeline, which overrules the config
    defaults: Mapping[str, object] = field(default_factory=dict)  # options, for the user's own strategies
    provided: Container[str] = ()  # the resources that the program gives
    cache: Callable[[], Any] | None = None  # gives the run's cache, if it may use one
    files: Any = None  # while checking: those that the run will write
    sources: dict[object, Any] = field(default_factory=dict)
    results: MutableMapping[str, object] = field(default_factory=dict)
    stored_at: dict[str, int] = field(default_factory=dict)
    last_job: str | None = None  # to have given a result
    rejected: list[Rejected] = field(default_factory=list)

    @property
    def last_result(self) -> object:
        return self.results.get(self.last_job or "")

    def store(self, name: str, value: object) -> None:
        self.results[name], self.stored_at[name] = value, ticket()

    def store_rejects(self, name: str) -> None:
        from pipecfg.tables.rejects import all_rejects

        self.store(name, all_rejects([each.table for each in self.rejected if each.name == name]))

    def forget(self, name: str) -> None:
        if self.stored_at.pop(name, None):
            del self.results[name]

    def forget_since(self, number: int) -> None:
        """A lazy step fails late, but the store must look as if nothing had run after it."""
        for name in [name for name, stored in self.stored_at.items() if stored > number]:
            self.forget(name)

    def result_named(self, name: str) -> str | None:
        alike = (
            [name] if name in self.results else [each for each in self.results if each.casefold() == name.casefold()]
        )
        return alike[0] if len(alike) == 1 else None

    def flush(self) -> None:
        if self.pending:
            from pipecfg.tables.pending import flush

            flush(self.pending)
