"""Strategies that need no table."""

import logging
import sys
from datetime import datetime
from typing import Annotated, Any, Literal

from pipecfg.errors import PipelineError, UsageError
from pipecfg.plugins import Access, Location, strategy
from pipecfg.protocols import Stop, StrategyContext, Table, Validator
from pipecfg.spec.scalars import as_text
from pipecfg.spec.triggers import validate_name


@strategy(lazy=True)
def use(*, value: Any) -> Any:
    """Make a value the output: another job's result, a template, or rows written out.

    - use: context:orders
    - use: {value: [{id: 1}, {id: 2}]}
    """
    return value


@strategy(effects=False, cacheable=False, passes_on=True)
def log(
    context: StrategyContext,
    *,
    input: Any = None,
    message: Any,
    level: Literal["debug", "info", "warning", "error"] = "info",
) -> Any:
    """Log a message, and hand the input on.

    - log: Found ${previous | length} orders
    """
    context.log.log(logging.getLevelNamesMapping()[level.upper()], as_text(message))
    return input


@strategy(effects=False, cacheable=False, passes_on=True)
def show(context: StrategyContext, *, input: Any = None, n: int = 10) -> Any:
    """Print the input's first `n` rows to standard error, and hand it on.

    - show: 5
    """
    print(context.mask(_preview(input, n)), file=sys.stderr)
    return input


def _preview(value: object, rows: int) -> str:
    if isinstance(value, list) and value and all(isinstance(row, dict) for row in value):
        from pipecfg.tables.table import to_table

        value = to_table(value)
    return value.preview(rows) if isinstance(value, Table) else as_text(value)


@strategy(effects=False, cacheable=False)
def now(*, format: str = "") -> str:
    """The local date and time as text: ISO 8601, or in a strftime `format`.

    - now: "%Y-%m-%d"
    """
    if format and "%" not in format:
        raise UsageError(f"the date format '{format}' has no % code; write it like '%Y-%m-%d'", format)
    moment = datetime.now().astimezone()
    return moment.strftime(format) if format else moment.isoformat(timespec="seconds")


@strategy(effects=False, cacheable=False, passes_on=True, ends_run=True)
def stop(context: StrategyContext, *, input: Any = None, message: Any = "") -> None:
    """End the run as a success. The input is the job's result, and later jobs do not run.

    - stop: Nothing to do today
    """
    if message:
        context.log.info(as_text(message))
    raise Stop(input)


@strategy(effects=False, cacheable=False)
def fail(*, message: Any = "the pipeline was told to fail") -> None:
    """Fail the run with a message.

    - fail: The export is empty
    """
    raise PipelineError(as_text(message))


ConfigPath = Annotated[Location, Access(writes=False, kind="config")]


def _run_config(
    context: StrategyContext, *, input: Any, path: Location, environment: dict[str, Any] | None = None
) -> Any:
    return context.run_pipeline(path.path, environment or {}, input)


@strategy(effects=False, cacheable=False, check=_run_config)
def run_pipeline(
    context: StrategyContext, *, input: Any = None, path: ConfigPath, environment: dict[str, Any] | None = None
) -> Any:
    """Run another config as one step. Its jobs get the input, and its last job's result is the output.

    Its paths start at its own folder, and `environment` overrides values that it declares.

    - run_pipeline: {path: largest.yaml, environment: {n: 2}}
    """
    return _run_config(context, input=input, path=path, environment=environment)


@strategy(effects=False, cacheable=False, passes_on=True)
def emit(
    context: StrategyContext, *, input: Any = None, name: Annotated[str, Validator(validate_name)], data: Any = None
) -> Any:
    """Raise an event, and hand the input on.

    Under `pipecfg serve`, once this run has succeeded, it starts the pipelines that have the trigger `event: NAME`,
    with `data` as their input. Anywhere else it is only logged.

    - emit: imported

    - emit: {name: imported, data: {rows: "${previous | length}"}}
    """
    context.emit(validate_name(name), data)
    context.log.info(f"Emitted the event '{name}'")
    return input


class Properties:
    """Values that steps share and change."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values

    def get(self, name: str, default: Any = None) -> Any:
        return self._values.get(name, default)

    def set(self, name: str, value: Any) -> None:
        self._values[name] = value


@strategy(takes_input=False)
def properties(*, values: dict[str, Any] | None = None) -> Properties:
    """Named values with `get` and `set`, which last for one run."""
    return Properties(values or {})
