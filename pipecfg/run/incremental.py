"""The option `incremental`."""

import re
from dataclasses import replace
from datetime import timedelta
from typing import Annotated, Any, Literal, NotRequired, TypedDict

from pipecfg.bind.pipeline import BoundStep
from pipecfg.bind.scope import Unknown
from pipecfg.errors import UsageError
from pipecfg.protocols import Increment, Table, Validator
from pipecfg.run.state import Action, LoadSettings, Reachability, StepCall
from pipecfg.spec.scalars import parse_duration

FILES = "files"


def _parse_overlap(text: str) -> timedelta | float:
    if re.fullmatch(r"\d+(\.\d+)?", text.strip()):
        return float(text)
    if (duration := parse_duration(text)) is None:
        raise UsageError(f"'overlap' is a number, or a time such as '2 hours', not '{text}'", "overlap")
    return duration


class Settings(TypedDict):
    column: NotRequired[str]  # without it, the step hands on new files
    start: NotRequired[Any]
    overlap: NotRequired[Annotated[str, Validator(_parse_overlap)]]
    new_source: NotRequired[Literal["continue", "separate"]]
    rewritten: NotRequired[Literal["append"]]


def run_incremental(action: Action, call: StepCall, *, incremental: str | Settings) -> Any:
    """Hands on only what its targets lack: `files`, a rising column's name, or {column, start, overlap}."""
    settings = settings_of(incremental)
    if call.run.loads is None:  # as in a test, which has had nothing and moves no mark
        return action(with_mark(call, settings.start, None))
    return call.run.loads.next_batch(action, call, settings)


def check_incremental(action: Action, call: StepCall, *, incremental: Any) -> Any:
    column = "" if isinstance(incremental, Unknown) else settings_of(incremental).column
    call = with_mark(call, Unknown(), None)
    output = action(call.doubted(Reachability.MAY_FAIL) if column is None else call)  # an inbox may be empty
    if not call.step.binding and call.spec.job == call.spec.name:
        raise UsageError("'incremental' is an option of the step that reads, not of its job", "incremental")
    if call.run.outer_job and not any(step.binding and _may_take_rows(step) for step in call.run.steps()):
        problem = "a config that runs as a step must itself write what 'incremental' gives"
        raise UsageError(f"{problem}; move the write into it, or `include` its job", "incremental")
    if column is None and not (call.step.binding and call.step.strategy.reads and call.step.strategy.traits.lazy):
        raise UsageError("`incremental: files` goes with a `read` of files", "incremental")
    if column and isinstance(output, Table) and not output.open and call.run.host.keeps_state:
        from pipecfg.column import find_column

        find_column(column, dict.fromkeys(output.names))
    return output


def _may_take_rows(step: BoundStep) -> bool:
    return not step.is_incremental and (step.strategy.has_effects or step.strategy.runs_config)


def with_mark(call: StepCall, mark: object, increment: Increment | None) -> StepCall:
    return replace(call, names={**call.names, "mark": mark}, increment=increment)


def settings_of(value: str | Settings) -> LoadSettings:
    if isinstance(value, str):
        return LoadSettings(None if value == FILES else value)
    if "column" in value and "rewritten" in value:
        raise UsageError("'rewritten' is for new files, so it takes no 'column'", "rewritten")
    if "column" not in value and (name := min(value.keys() & {"start", "overlap"}, default=None)):
        raise UsageError(f"'{name}' goes with the 'column' that rises", name)
    overlap = _parse_overlap(value["overlap"]) if "overlap" in value else None
    return LoadSettings(value.get("column"), value.get("start"), overlap, value.get("new_source"), "rewritten" in value)
