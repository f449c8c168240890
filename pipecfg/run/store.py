"""A run's results by name, which can be rolled back to an earlier step."""

from collections import ChainMap
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field
from itertools import count

from pipecfg.protocols import Rejects, Table
from pipecfg.spec.model import StepSpec


@dataclass
class Rejected:
    """The rows that one call of a step has set aside."""

    name: str
    table: Table
    step: StepSpec
    by: Rejects
    rows: int = 0
    kept: int = 0


@dataclass
class Store:
    next_number: Callable[[], int] = field(default_factory=lambda: count(1).__next__)  # orders calls and results
    results: MutableMapping[str, object] = field(default_factory=dict)
    stored_at: dict[str, int] = field(default_factory=dict)
    rejected: list[Rejected] = field(default_factory=list)
    last_job: str | None = None  # to have given a result

    @property
    def last_result(self) -> object:
        return self.results.get(self.last_job or "")

    def put(self, name: str, value: object) -> None:
        self.results[name], self.stored_at[name] = value, self.next_number()

    def put_rejects(self, name: str) -> None:
        from pipecfg.tables.rejects import all_rejects

        self.put(name, all_rejects([each.table for each in self.rejected if each.name == name]))

    def remove(self, name: str) -> None:
        if self.stored_at.pop(name, None):
            del self.results[name]

    def roll_back(self, number: int) -> None:
        """Remove what was stored after that call started. A lazy step fails late, when later ones have run."""
        for name in [name for name, stored in self.stored_at.items() if stored > number]:
            self.remove(name)

    def find(self, name: str) -> str | None:
        """Return the stored name that is meant, which may differ in case."""
        if name in self.results:
            return name
        alike = [each for each in self.results if each.casefold() == name.casefold()]
        return alike[0] if len(alike) == 1 else None

    def fork(self) -> "Store":
        """Return a store for another thread, which sees these results and keeps its own apart."""
        return Store(self.next_number, ChainMap({}, self.results), rejected=[*self.rejected])

    def merge(self, forks: list["Store"]) -> None:
        """Take over what the forks stored, in their order, so that timing changes no result."""
        earlier = len(self.rejected)
        for fork in forks:
            self.rejected += fork.rejected[earlier:]
            for name in fork.stored_at:
                self.put(name, fork.results[name])
        for name in {each.name for each in self.rejected[earlier:]}:
            self.put_rejects(name)
