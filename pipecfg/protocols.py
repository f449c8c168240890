"""The types that every layer shares."""

import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import datetime
from logging import LoggerAdapter
from pathlib import Path
from threading import Event, Thread, current_thread
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from pipecfg.errors import StepError, UsageError
from pipecfg.security.confinement import guard

Function = TypeVar("Function", bound=Callable[..., Any])
Value = TypeVar("Value")
Frame = Literal["pandas", "polars", "lazy", "arrow", "records", "spark"]
EngineName = Literal["polars", "spark"]


class Table(ABC):
    """A table as steps hand it to one another: immutable, and not computed until something needs its rows."""

    computed: bool  # as far as anything has needed it
    is_pending: bool  # pending work is to compute all its rows and columns
    open: bool  # its columns are not known, so it has any column that is asked for
    types_known: bool  # its columns have the types that the run will see

    @abstractmethod
    def assuming(self, column: str) -> "Table":
        """Return the table with one more column, which has no values."""

    @abstractmethod
    def with_unknown_types(self) -> "Table":
        """Return the same table, marked so that no type of it is a fault."""

    @abstractmethod
    def with_readings_of(self, input: "Table") -> "Table":
        """Return a function's output with the reading of each column whose cells all came in under that name."""

    @abstractmethod
    def provisional(self) -> "Table":
        """Return the same table, marked as one whose file may change first: only a typo in a column is a fault."""

    @property
    @abstractmethod
    def known_rows(self) -> int | None:
        """The number of rows, if it is known without computing."""

    @property
    @abstractmethod
    def is_lazy(self) -> bool:
        """Whether each use of its rows would compute them, since they are not in memory."""

    @property
    @abstractmethod
    def names(self) -> list[str]:
        """The column names."""

    @abstractmethod
    def type_names(self) -> dict[str, str]:
        """Return each column's type, as users spell it."""

    @abstractmethod
    def to(self, frame: Frame) -> Any:
        """Return the rows in an object that the caller is free to change."""

    @abstractmethod
    def for_store(self) -> Any:
        """Return the rows as the store shows them: in pandas, with any index as columns."""

    @abstractmethod
    def column(self, name: str) -> list[Any]: ...

    @abstractmethod
    def schedule(self, keep: int | None) -> None:
        """Add the whole table to the pending work. `keep` is the number of rows to hold; None holds all."""

    @abstractmethod
    def force(self) -> None:
        """Compute the table now, so that any error in it is raised."""

    @abstractmethod
    def preview(self, rows: int) -> str:
        """Return the first rows as text for people."""

    @abstractmethod
    def __len__(self) -> int: ...

    def __str__(self) -> str:
        return self.preview(20)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        yield from self.to("records")


class EngineSettings(NamedTuple):
    """Which engine computes a run's tables, and where."""

    name: EngineName = "polars"
    master: str | None = None
    settings: tuple[tuple[str, object], ...] = ()


class Pending(Protocol):
    """The checks and writes that steps have put off. Each is a `PendingAction`, which needs the table library."""

    engine: EngineSettings
    memory: int | None  # bytes

    def add(self, action: Any) -> None: ...

    def flush(self, *more: Any) -> None:
        """Carry out the pending actions and these, in one pass."""

    def fork(self) -> "Pending":
        """Return an empty list of work with the same settings, for another thread."""


class StepContext(ABC):
    """What a step may know about its run. A parameter annotated with this class gets it."""

    job: str
    step: str
    attempt: int  # 1 for the first
    folder: Path

    @property
    @abstractmethod
    def environment(self) -> Mapping[str, Any]: ...

    @property
    @abstractmethod
    def store(self) -> Mapping[str, Any]: ...

    @property
    @abstractmethod
    def log(self) -> "LoggerAdapter[Any]": ...

    @property
    @abstractmethod
    def resources(self) -> Mapping[str, Any]: ...

    def path(self, relative: str | Path) -> Path:
        """Return a path that starts at the config's folder."""
        return guard().path(relative, self.folder) / Path(relative).expanduser()

    @abstractmethod
    def mask(self, text: str) -> str:
        """Return the text without the run's secrets."""


class StrategyContext(StepContext):
    """What a declared strategy may also do with its run."""

    spec: Any  # the step as the config has it
    number: int  # a step that starts later has a higher one
    started: datetime  # when the run did
    checking: bool  # the checker is calling, so nothing may be changed or computed
    pending: Pending
    rejects: "Rejects | None"
    increment: "Increment | None"  # under the option `incremental`
    mark_moves: "tuple[MarkMove, ...]" = ()  # of the step's target, if the step writes a load's batch
    filled_tables: "tuple[FilledTable, ...]" = ()  # if that target is an `execute`
    receipt: "CommitToken | None"  # if the run can be resumed, and the step has effects

    @abstractmethod
    def table(self, name: str) -> Table:
        """Return a stored result as a table. The name may differ in case, if only one result fits."""

    @abstractmethod
    def add_secret(self, text: str) -> None:
        """Have the run mask a text from now on, as it does a `secret()`."""

    @abstractmethod
    def shared(self, factory: Callable[[], Value]) -> Value:
        """Return this run's one result of `factory()`."""

    @abstractmethod
    def run_pipeline(self, path: Path, environment: Mapping[str, object], input: object) -> object:
        """Run another config, or check it while `checking`, and return its last result."""

    @abstractmethod
    def map(self, function: "Callable[[StrategyContext, Any], Value]", items: Iterable[Any]) -> list[Value]:
        """Return `function(context, item)` for each item, in order. As many run at once as the run's `parallel` allows.

        Each call gets a context with pending work of its own, which is carried out when the call returns. After a
        failure no more items start.
        """

    @abstractmethod
    def later_outputs(self) -> set[str]:
        """Return the identities of the files and folders that later steps write, and no earlier one."""

    @abstractmethod
    def next_calls(self) -> Iterator[tuple[Callable[..., Any], Callable[[Any], Any]]]:
        """Yield the function of each next step, and what calls it on an input, while nothing else sees the outputs."""

    @abstractmethod
    def only_written_to(self) -> Sequence[Any]:
        """Return the locations of the next step, if that is a `write` and nothing else can see this step's rows."""

    @abstractmethod
    def wrote(self, target: str, rows: int | None = None) -> None:
        """Report an output."""

    @abstractmethod
    def note(self, line: str) -> None:
        """Say what the step has left out or assumed: once in the log, and in history."""

    @abstractmethod
    def emit(self, name: str, data: object) -> None:
        """Report an event that other pipelines can start on."""

    @abstractmethod
    def failure(self, cause: BaseException) -> StepError:
        """Return an error that names this step, even if its work was done while a later step ran."""

    @abstractmethod
    def report_pass(
        self, seconds: float, succeeded: bool, steps: "Callable[[], Iterable[StrategyContext | None]]"
    ) -> None:
        """Report a pass of the engine, which did the work of these steps."""


class Rejects(ABC):
    """Where a step with the option `rejects` puts the rows that fail."""

    @abstractmethod
    def add(self, step: StrategyContext, table: Table) -> None: ...

    @abstractmethod
    def count(self, step: StrategyContext, table: Table, rejected: int, kept: int) -> None:
        """Report how many rows were rejected, and raise if that is too many."""


class MarkMove(NamedTuple):
    """A change to one of a target's marks, made in the commit that writes the rows.

    If the mark is `after` already, that commit has taken place. If it is neither, another run has moved it: an error.
    """

    id: str
    before: str | None  # None if the target had no such mark
    after: str | None  # None removes it


class FilledTable(NamedTuple):
    """A table that an `execute` fills, so that its mark counts only until the table is dropped."""

    name: str
    keeps_rows: bool  # or else the statements make it anew each time


@dataclass
class FoundFiles:
    """How the files of a read compare with those that a mark has had."""

    entries: Mapping[str, str] = field(default_factory=dict)  # the mark's, once the rows are loaded
    count: int = 0  # of the files that are read
    size: int = 0  # their bytes, unpacked
    whole: set[str] = field(default_factory=set)  # those that are read whole, by their names in the old mark
    grown: list[str] = field(default_factory=list)  # those of which only the new lines are read
    rewritten: list[str] = field(default_factory=list)  # those that are read whole though the mark has had them


@dataclass
class Increment:
    """What an incremental step is asked for. It may give old rows too, which the run leaves out, but no old file."""

    column: str | None = None
    since: Any = None  # the least value that is wanted, besides null; None if all are
    files: Mapping[str, str] | None = None  # the mark's entry for each file, if it is new files that are wanted
    texts: tuple[str, ...] = ()  # the columns in which earlier files had text
    conventions: Mapping[str, str] = field(default_factory=dict)  # their decimal marks and orders of dates
    appends: bool = False  # a target would keep a row twice

    # What a `read` tells the run.
    key: tuple[str, ...] = ()  # the table's primary key
    highest: Any = None  # the column's highest value, if that is below `since`
    found: FoundFiles | None = None


class CommitToken(ABC):
    """Identifies one effect and enters it in the run's journal, so that no later attempt at the run repeats it."""

    id: str  # of the effect: the same in each attempt at the run, and in no other run
    repeatable: bool  # doing it twice leaves the same as doing it once
    must_prove: bool  # the step may be tried again, so its target must be able to tell if it took place
    earlier_value: str | None  # what an earlier attempt gave to `begin`, if that one did not get to its end

    @abstractmethod
    def begin(self, token_value: str = "") -> None:
        """Record that the effect is about to take place, with what will show whether it did."""

    @abstractmethod
    def failed(self) -> None:
        """Record that it did not take place."""

    @abstractmethod
    def done(self) -> None: ...

    @abstractmethod
    def refuse_unless_repeated(self) -> None:
        """Raise, since the effect may have taken place before, unless the user has asked to repeat it."""


current_step: ContextVar[StrategyContext | None] = ContextVar("current_step", default=None)
deadline: ContextVar[float] = ContextVar("deadline", default=float("inf"))  # by `time.monotonic`
# For each time limit and group of threads around a step: what began under `waited_for`, and its thread until it ends.
awaited_work: ContextVar[tuple[dict[object, Thread | None], ...]] = ContextVar("awaited_work", default=())
# An event for the current thread, and for each that it works for. It is set when that thread is told to stop.
stop_requests: ContextVar[tuple[Event, ...]] = ContextVar("stop_requests", default=())
# An event for each run that is under way here, the outermost first. It is set when that run has ended.
run_ends: ContextVar[tuple[Event, ...]] = ContextVar("run_ends", default=())


class TimedOut(BaseException):
    """Raised in a step whose time is up. It is no `Exception`, so that the step does not catch it by accident."""


def raise_if_late() -> None:
    if time.monotonic() >= deadline.get():
        raise TimedOut


@contextmanager
def waited_for(work: object) -> Iterator[None]:
    """Neither a timeout nor Ctrl-C leaves a step behind within this block, such as in the middle of a write."""
    limits = awaited_work.get()
    try:
        for begun in limits:
            begun[work] = current_thread()
        yield
    finally:
        for begun in limits:
            begun[work] = None


class UnknownUntilRun(Exception):
    """Raised while a config is being checked, for a value that only the run can tell."""


class NothingNew(Exception):
    """Raised by a step under `incremental: files` that finds no new file."""


class Stop(Exception):
    """Ends the run as a success, with `output` as the result of the current job."""

    def __init__(self, output: object) -> None:
        self.output = output


# The pattern of what stands in for a `${}` in SQL text. Unicode keeps these two characters out of all text.
VALUE_MARKER = "\ufdd0(?P<index>\\d+)\ufdd1"


@dataclass(frozen=True)
class Sql:
    """SQL from a config, with the value of each `${}` kept apart, so that a value is never read as SQL.

    `values[i]` stands between `pieces[i]` and `pieces[i + 1]`, possibly inside quotes.
    """

    pieces: tuple[str, ...]
    values: tuple[object, ...] = ()

    def __str__(self) -> str:
        return "".join(f"{piece}{value}" for piece, value in zip(self.pieces, (*self.values, ""), strict=True))

    def with_markers(self) -> str:
        """Return the text with a `VALUE_MARKER` in the place of each value."""
        if any("\ufdd0" in piece for piece in self.pieces):
            raise UsageError("the SQL holds U+FDD0, which is not a character")
        return self.pieces[0] + "".join(f"\ufdd0{index}\ufdd1{piece}" for index, piece in enumerate(self.pieces[1:]))


class Validator(NamedTuple):
    """In `Annotated[…]`: a test of one argument, which the checker can make before the step's input is known."""

    test: Callable[[Any], object]


class Traits(NamedTuple):
    """What a strategy declares that its signature cannot. `plugins.strategy` explains each field.

    The defaults are those of a plain function, which declares nothing and so may do anything.
    """

    declared: bool = False
    lazy: bool = False
    effects: bool = True
    cacheable: bool = True
    repeatable: bool | Callable[[Mapping[str, Any]], bool] = False
    gives_proof: bool = False
    check: Callable[..., object] | None = None
    passes_on: bool = False
    takes_input: bool = True
    ends_run: bool = False
    rejects: bool = False
    results: Callable[[Mapping[str, Any]], set[str]] | None = None
    locations: Callable[[Mapping[str, Any]], list[Any] | None] | None = None
    needs_spark: bool = False


def loaded_class(module: str, name: str) -> Any:
    """Return a library's class for `isinstance`, without importing the library; `()`, which fits nothing, until then.

    Another thread may be midway through importing it, so the module alone does not tell.
    """
    return getattr(sys.modules.get(module), name, ())


def report(message: str) -> None:
    if step := current_step.get():
        step.note(message)
