"""What a package needs to add strategies, formats and databases. The standard ones declare themselves the same way."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Annotated, Any

from pipecfg.errors import DataError, UsageError
from pipecfg.protocols import Function, Sql, StrategyContext, Traits, Validator
from pipecfg.storage.locations import Access, Location

if TYPE_CHECKING:
    from pipecfg.column import find_column
    from pipecfg.databases.database import Database
    from pipecfg.databases.writable import Writable
    from pipecfg.formats.registry import Format
    from pipecfg.tables import plan
    from pipecfg.tables.actions import Write
    from pipecfg.tables.source_sink import Sink, Source
    from pipecfg.tables.table import LazyTable, to_table
    from pipecfg.write.targets import atomic_path

__all__ = [
    "Access",
    "DataError",
    "Database",
    "Format",
    "LazyTable",
    "Location",
    "ReadPath",
    "Sink",
    "Source",
    "Sql",
    "StrategyContext",
    "UsageError",
    "Validator",
    "Writable",
    "Write",
    "WritePath",
    "atomic_path",
    "find_column",
    "plan",
    "strategy",
    "to_table",
]

ReadPath = Annotated[Location, Access(writes=False)]
WritePath = Annotated[Location, Access(writes=True)]


def strategy(
    *,
    lazy: bool = False,
    effects: bool | None = None,
    cacheable: bool = True,
    repeatable: bool | Callable[[Mapping[str, Any]], bool] = False,
    gives_proof: bool = False,
    check: Callable[..., object] | None = None,
    passes_on: bool = False,
    takes_input: bool = True,
    ends_run: bool = False,
    rejects: bool = False,
    results: Callable[[Mapping[str, Any]], set[str]] | None = None,
    locations: Callable[[Mapping[str, Any]], list[Location] | None] | None = None,
) -> Callable[[Function], Function]:
    """Declare what a function does. It then touches no file, URL or database but those of its `Location` parameters.

    lazy: it only builds a plan or defers work, so the checker may call it.
    effects: it changes something outside the run, so tests leave it out. True by default, unless it is lazy.
    cacheable: its output follows from its input, its arguments and the local files that it reads.
    repeatable: its effect is the same if it is called twice; or a function of the arguments that tells.
    gives_proof: where `context.receipt.must_prove`, it sees to it itself that its effect is not repeated.
    check: a function with the same parameters, which the checker calls in its place.
    passes_on: its output is its input.
    takes_input: whether a parameter gets the previous step's output.
    ends_run: it may end the run as a success.
    rejects: it can set bad rows aside.
    results: returns the stored results that its arguments name in words, as an SQL query does.
    locations: returns the parts of its locations that it uses with these arguments, or None if it cannot tell.
    """
    traits = Traits(
        declared=True,
        lazy=lazy,
        effects=not lazy if effects is None else effects,
        cacheable=cacheable,
        repeatable=repeatable,
        gives_proof=gives_proof,
        check=check,
        passes_on=passes_on,
        takes_input=takes_input,
        ends_run=ends_run,
        rejects=rejects,
        results=results,
        locations=locations,
    )

    def declare(function: Function) -> Function:
        function.traits = traits  # type: ignore[attr-defined]
        return function

    return declare


# These load Polars or SQLAlchemy, which a pipeline of plain functions never needs.
_MODULES = {
    "atomic_path": "write.targets",
    "Database": "databases.database",
    "Writable": "databases.writable",
    "Format": "formats.registry",
    "Write": "tables.actions",
    "find_column": "column",
    "Sink": "tables.source_sink",
    "Source": "tables.source_sink",
    "LazyTable": "tables.table",
    "to_table": "tables.table",
}


def __getattr__(name: str) -> Any:
    if name == "plan":
        return import_module("pipecfg.tables.plan")
    if name not in _MODULES:
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
    return getattr(import_module(f"pipecfg.{_MODULES[name]}"), name)
