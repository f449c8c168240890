"""What a run without effects calls in place of the declared strategies that read, write or call out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from pipecfg.bind.signature import Strategy
from pipecfg.protocols import StrategyContext
from pipecfg.storage.locations import Location

Arguments = Mapping[str, Any]
Instead = Callable[[Strategy, Any, Arguments, StrategyContext], Any]


@dataclass(frozen=True)
class StandIn(Strategy):
    """Takes the same arguments as the strategy, and does something else with them."""

    instead: Instead = field(kw_only=True)
    real: Strategy = field(kw_only=True)

    @classmethod
    def of(cls, real: Strategy, instead: Instead, **changes: Any) -> Strategy:
        parts = {field.name: getattr(real, field.name) for field in fields(Strategy)}
        return cls(**parts | changes, real=real, instead=instead)

    def call(self, input: object, arguments: Arguments, context: StrategyContext) -> Any:
        return self.instead(self.real, input, arguments, context)


class StandIns(ABC):
    """Decides which strategies have a stand-in. A test's work on given rows, and a rehearsal's on the real ones."""

    def substitute(self, real: Strategy, is_resource: bool) -> Strategy:
        if not real.traits.declared:
            return real
        if is_resource:
            return StandIn.of(real, self._open_database) if real.writes else real
        if real.has_effects:
            return StandIn.of(real, self._act, **self._changes(real))
        return StandIn.of(real, self._read) if real.is_source else real

    def _changes(self, real: Strategy) -> dict[str, Any]:
        """Return the fields in which the stand-in for a strategy with effects differs from it."""
        return {}

    @abstractmethod
    def _open_database(self, real: Strategy, input: Any, arguments: Arguments, context: StrategyContext) -> Any:
        """Return a database resource without creating its tables."""

    @abstractmethod
    def _act(self, real: Strategy, input: Any, arguments: Arguments, context: StrategyContext) -> Any:
        """Return a step's output without its effect, and remember what it would have written."""

    @abstractmethod
    def _read(self, real: Strategy, input: Any, arguments: Arguments, context: StrategyContext) -> Any:
        """Return what a step would read after the writes so far."""


def locations_in(arguments: Arguments) -> list[Location]:
    return [value for value in arguments.values() if isinstance(value, Location)]
