"""What the steps of one run share."""

from dataclasses import dataclass, field
from typing import Any

from pipecfg.protocols import Backlog
from pipecfg.run.events import Listeners
from pipecfg.run.registry import Registry
from pipecfg.run.scope import Environment
from pipecfg.spec.model import Config


@dataclass
class Session:
    config: Config
    registry: Registry
    environment: Environment
    listeners: Listeners = field(default_factory=Listeners)
    backlog: Backlog = field(default_factory=Backlog)
    sources: dict[object, Any] = field(default_factory=dict)
    results: dict[str, object] = field(default_factory=dict)
    stored_at: dict[str, int] = field(default_factory=dict)  # the number of the step after which each was stored
    steps_started: int = 0

    def store(self, name: str, value: object) -> None:
        self.results[name], self.stored_at[name] = value, self.steps_started

    def forget(self, name: str) -> None:
        self.results.pop(name, None)
        self.stored_at.pop(name, None)

    def result_named(self, name: str) -> str | None:
        alike = (
            [name] if name in self.results else [each for each in self.results if each.casefold() == name.casefold()]
        )
        return alike[0] if len(alike) == 1 else None

    def settle(self) -> None:
        if self.backlog:
            from pipecfg.tables.duties import settle

            settle(self.backlog)
