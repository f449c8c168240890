"""An engine's workers, as the user's own code meets them. An engine that has any has a module `user_code`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol, cast

from pipecfg.errors import UsageError
from pipecfg.protocols import Engine, Table

if TYPE_CHECKING:
    from pipecfg.tables.columns import Columns
    from pipecfg.tables.table import LazyTable

NEEDS_SPARK = "needs Spark; set `engine: spark` under `execution`, or pass --engine spark"

Gather = Callable[[list[dict[Any, Any]]], None]
Work = Callable[[Iterator[Any], Gather, Gather], Iterator[Any]]  # sorts batches into good and bad; reports on each


class Gathered(Protocol):
    """Records, as a `Gathering` has them."""

    rows: int

    def table(self, usual: "Columns") -> "LazyTable": ...


class Workers(Protocol):
    def spark(self) -> Any:
        """The `SparkSession`."""

    def to_dataframe(self, table: "LazyTable") -> Any:
        """A Spark `DataFrame` with the table's own names, and its rows in order."""

    def translated(self) -> AbstractContextManager[None]:
        """Within this block, Spark's errors come without its plans and stacks."""

    def apply(self, table: Table, work: Work, at_least: int) -> tuple[list[Any], Gathered, Gathered]:
        """Do the work once for each partition, in batches of `at_least` rows where there are so many."""

    def pickled(self, value: object, modules: Sequence[ModuleType]) -> bytes:
        """With the code that it uses of these modules, since the workers may not be able to import them."""

    def portable(self, value: Any, otherwise: Any) -> Any:
        """The value, if a report can hold it."""


def has_workers(engine: Engine) -> bool:
    return find_spec(_module(engine)) is not None


def workers_of(engine: Engine) -> Workers:
    if not has_workers(engine):
        raise UsageError(f"it {NEEDS_SPARK}")
    return cast(Workers, import_module(_module(engine)))


def _module(engine: Engine) -> str:
    return f"{__package__}.{engine.name}.user_code"
