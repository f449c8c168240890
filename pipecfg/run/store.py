"""The results of a run, or of one item of a loop, by name."""

from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from itertools import count

from pipecfg.protocols import Rejects, Table
from pipecfg.spec.model import StepSpec

Snapshot = Mapping[str, tuple[int, object]]  # by name: when it was stored, and the value


class Rejected:
    """The rows that one call of a step has set aside."""

    def __init__(self, name: str, table: Table, step: StepSpec, by: Rejects) -> None:
        self.name, self.table, self.step, self.by = name, table, step, by
        self.rows = self.kept = 0


class Store:
    """A store is changed by one line of work only, so within it, what was stored later follows from what came before.

    Work that must not see or undo another's, as the items of a loop, gets a `fork` each. Jobs side by side
    get one each from `after`.
    """

    def __init__(self, results: MutableMapping[str, object] | None = None) -> None:
        self.results = {} if results is None else results
        self.next_number: Callable[[], int] = count(1).__next__  # orders calls and results
        self.stored_at: dict[str, int] = {}  # of its own results, without those that a fork only sees
        self.rejected: list[Rejected] = []
        self.last_job: str | None = None  # to have given a result
        self._outer: Store | None = None
        self._lasting: set[str] = set()  # the names that outlast a fork
        self._of_rejects: set[str] = set()
        self._rejected_before: list[Rejected] = []  # by the jobs whose results it sees

    @property
    def last_result(self) -> object:
        return self.results.get(self.last_job or "")

    def find(self, name: str) -> str | None:
        """Return the stored name that is meant, which may differ in case."""
        if name in self.results:
            return name
        alike = [stored for stored in self.results if stored.casefold() == name.casefold()]
        return alike[0] if len(alike) == 1 else None

    def put(self, name: str, value: object, *, lasting: bool = False) -> None:
        """Store a result. In a fork, it ends with the fork unless it is `lasting`."""
        self.results[name], self.stored_at[name] = value, self.next_number()
        if lasting:
            self._lasting.add(name)

    def put_default(self, name: str, value: object) -> None:
        """Store a result outside all forks, unless there is one of that name."""
        if self._outer:
            self._outer.put_default(name, value)
        elif name not in self.results:
            self.put(name, value)

    def put_rejects(self, name: str) -> None:
        """Store, as one table, all the rows that were set aside under this name."""
        from pipecfg.tables.rules import all_rejects

        entries = (*self._rejected_before, *self.rejected)
        self.put(name, all_rejects([entry.table for entry in entries if entry.name == name]), lasting=True)
        self._of_rejects.add(name)

    def remove(self, name: str) -> None:
        if self.stored_at.pop(name, None):
            del self.results[name]

    def snapshot(self) -> Snapshot:
        return {name: (number, self.results[name]) for name, number in self.stored_at.items()}

    def roll_back(self, number: int, before: Snapshot | None = None) -> None:
        """Undo what was stored after that call started. A name gets back the value that it had `before`, if any."""
        for name in [name for name, stored in self.stored_at.items() if stored > number]:
            if before and name in before and before[name][0] < number:
                self.stored_at[name], self.results[name] = before[name]
            else:
                self.remove(name)

    def withdraw_rejects(self, start: int) -> None:
        """Forget the rows that were set aside from this place on, by work that has failed."""
        for entry in self.rejected[start:]:
            entry.rows = 0  # so that they no longer count towards a limit
        del self.rejected[start:]

    def fork(self) -> "Store":
        """Return a store that sees these results and keeps its own apart."""
        fork = Store(ChainMap({}, self.results))
        fork.next_number, fork._outer = self.next_number, self
        return fork

    def after(self, earlier: Iterable["Store"]) -> "Store":
        """Return a store for a job, which sees the results in the stores of these earlier jobs."""
        seen = Store()
        seen.take_over(earlier, 0)
        store = Store(ChainMap({}, seen.results))
        store.next_number, store._rejected_before = self.next_number, seen.rejected
        return store

    def take_over(self, jobs: Iterable["Store"], number: int) -> None:
        """Take over all that these jobs have stored, in this order, as if it had been stored at that number."""
        rejects = Counter[str]()
        for store in jobs:
            self.results.update({name: store.results[name] for name in store.stored_at})
            self.stored_at |= dict.fromkeys(store.stored_at, number)
            self.rejected += store.rejected
            self.last_job = store.last_job or self.last_job
            rejects.update(store._of_rejects & store.stored_at.keys())
        for name in (name for name, stores in rejects.items() if stores > 1):
            self.put_rejects(name)
            self.stored_at[name] = number

    @property
    def leaves_something(self) -> bool:
        """Whether a fork has anything for `merge`."""
        return bool(self.rejected or self._lasting)

    def merge(self, forks: Iterable["Store"]) -> None:
        """Take over the forks' rejects and lasting results, in this order, so that timing changes no result."""
        numbers: dict[str, int] = {}
        for fork in forks:
            self.rejected += fork.rejected
            self._of_rejects |= fork._of_rejects
            for name in filter(fork._lasting.__contains__, fork.stored_at):
                self.put(name, fork.results[name], lasting=True)
                numbers[name] = fork.stored_at[name]
        for name in filter(self._of_rejects.__contains__, numbers):
            self.put_rejects(name)
        self.stored_at |= numbers  # a step that fails late undoes only what came after it
