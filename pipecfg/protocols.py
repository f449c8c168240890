"""What the layers share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from logging import LoggerAdapter
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from pipecfg.errors import StepError
from pipecfg.security.confinement import guard

Function = TypeVar("Function", bound=Callable[..., Any])
Frame = Literal["pandas", "polars", "lazy", "arrow", "records", "spark"]


class Table(ABC):
    """A table as steps hand it to one another: immutable, and not computed until something needs its rows."""

    computed: bool  # as far as anything has needed it
    open: bool  # it has any column that is asked for: it stems from an empty list, or from a function yet to run
    certain: bool  # its types are the ones that the run will see

    @abstractmethod
    def assuming(self, column: str) -> "Table":
        """With one more column, which has no values."""

    @abstractmethod
    def doubted(self) -> "Table":
        """The same table, but not `certain`."""

    @property
    @abstractmethod
    def known_rows(self) -> int | None:
        """How many rows it has, if that takes no computing."""

    @property
    @abstractmethod
    def names(self) -> list[str]:
        """Those of its columns."""

    @abstractmethod
    def type_names(self) -> dict[str, str]:
        """Each column's type, as users know it."""

    @abstractmethod
    def to(self, frame: Frame) -> Any:
        """The rows, in an object that the caller is free to change."""

    @abstractmethod
    def column(self, name: str) -> list[Any]: ...

    @abstractmethod
    def schedule(self, keep: int | None) -> None:
        """Have the whole table computed with the rest of the pending. `keep` so many rows; None for all."""

    @abstractmethod
    def force(self) -> None:
        """Compute the table now, to see that it can be done."""

    @abstractmethod
    def preview(self, rows: int) -> str:
        """The first rows, for people."""

    @abstractmethod
    def __len__(self) -> int: ...

    def __str__(self) -> str:
        return self.preview(20)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        yield from self.to("records")


EngineName = Literal["polars", "spark"]


class Engine(NamedTuple):
    """What computes a run's tables, and where."""

    name: EngineName = "polars"
    master: str | None = None
    settings: tuple[tuple[str, object], ...] = ()


class PendingWork(list[Any]):
    """Checks and writes that steps have put off, so that one pass over the data serves them all."""

    def __init__(
        self, *, dry: bool = False, memory: int | None = None, cache: Any = None, engine: Engine | None = None
    ) -> None:
        self.engine = engine or Engine()
        self.dry = dry  # while a config is being checked, nothing is computed
        self.memory = memory  # bytes
        self.cache = cache  # if set, it computes the duties, in place of the engine


class Rejects(ABC):
    """Where a step with the option `rejects` puts the rows that fail."""

    @abstractmethod
    def add(self, step: "StepContext", table: Table) -> None: ...

    @abstractmethod
    def count(self, step: "StepContext", table: Table, rejected: int, kept: int) -> None:
        """Report how many there were. Raises if that is too many."""


class StepContext(ABC):
    """What a step may know about its run. A parameter annotated with this class gets it."""

    job: str
    step: str
    attempt: int  # 1 for the first
    number: int  # a step that starts later has a higher one
    folder: Path
    pending: PendingWork
    rejects: Rejects | None
    sources: dict[object, Any]  # opened since the last step that may have changed a file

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
        """A path as the config means it: from the config's folder."""
        return guard().path(relative, self.folder) / Path(relative).expanduser()

    @abstractmethod
    def table(self, name: str) -> Table:
        """A stored result as a table. The name may differ in case, if only one fits."""

    @abstractmethod
    def run_pipeline(self, path: Path, environment: Mapping[str, object], input: object) -> object:
        """The last result of another config."""

    @abstractmethod
    def mask(self, text: str) -> str:
        """The text without the run's secrets."""

    @abstractmethod
    def flush(self) -> None:
        """Carry out the pending."""

    @abstractmethod
    def failure(self, cause: BaseException) -> StepError:
        """The error that blames this step, even if its work was done while a later one ran."""

    @abstractmethod
    def wrote(self, target: str, rows: int | None = None) -> None:
        """Report an output."""

    @abstractmethod
    def emit(self, name: str, data: object) -> None:
        """Report an event, for other pipelines to start on."""

    @abstractmethod
    def computed(self, seconds: float, succeeded: bool, steps: "Callable[[], Iterable[StepContext | None]]") -> None:
        """Report a pass of the engine, which did the work of these steps."""


current_step: ContextVar[StepContext | None] = ContextVar("current_step", default=None)


deadline: ContextVar[float] = ContextVar("deadline", default=float("inf"))  # by `time.monotonic`


class TimedOut(BaseException):
    """Raised in a step whose time is up. It is no `Exception`, so that the step does not catch it by the way."""


class UnknownUntilRun(Exception):
    """While a config is being checked: only the run can tell this value."""


class Stop(Exception):
    """Ends the run as a success, with `output` as the result of the current job."""

    def __init__(self, output: object) -> None:
        self.output = output


@dataclass(frozen=True)
class Sql:
    """SQL from a config, with the value of each `${}` kept apart, so that a value is never read as SQL.

    `values[i]` stands between `pieces[i]` and `pieces[i + 1]`, possibly inside quotes.
    """

    pieces: tuple[str, ...]
    values: tuple[object, ...] = ()

    def __str__(self) -> str:
        return "".join(f"{piece}{value}" for piece, value in zip(self.pieces, (*self.values, ""), strict=True))


@dataclass(frozen=True)
class Validator:
    """In `Annotated[…]`: a test of the argument on its own, which can be made before the step's input is known."""

    test: Callable[[Any], object]


@dataclass(frozen=True)
class Traits:
    """What a strategy says about itself that its signature cannot."""

    plans: bool = False  # it only describes work, so `check` may call it, and the pending can wait
    passes_on: bool = False  # its output is its input
    ends_run: bool = False
    takes_input: bool = True
    takes_unknown: bool = False  # it can plan even if only the run can tell its input
    rejects: bool = False  # it can set bad rows aside
    needs_spark: bool = False
    reads: str | None = None  # the parameter that names the file it reads
    writes: str | None = None
    names_results: Callable[[Mapping[str, Any]], set[str]] | None = None  # those that its arguments name in words


def traits(**settings: Any) -> Callable[[Function], Function]:
    def mark(function: Function) -> Function:
        function.traits = Traits(**settings)  # type: ignore[attr-defined]
        return function

    return mark
