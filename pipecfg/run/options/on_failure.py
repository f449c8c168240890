"""The option `on_failure`."""

from dataclasses import replace
from typing import Any, Literal

from pipecfg.bind.scope import Unknown, either
from pipecfg.errors import StepError
from pipecfg.run.call import Action, Reachability, StepCall
from pipecfg.run.eager import is_recoverable, run_eagerly
from pipecfg.run.step_context import RunningStep, replayable

OnFailure = Literal["stop", "skip", "continue"]


def run(action: Action, call: StepCall, *, on_failure: OnFailure) -> Any:
    """`stop` fails the run; `skip` hands the previous output on; `continue` hands on {success: false, error: …}."""
    if on_failure == "stop":
        return action(call)
    call = replace(call, previous=replayable(call.previous, call))
    journal = call.run.journal if on_failure == "skip" else None
    if journal and journal.stays_skipped(call):
        RunningStep(call).log.warning(f"'{call.spec.name}' is skipped, as it was in the failed run")
        return call.previous
    try:
        return run_eagerly(action, call)
    except StepError as error:
        if not is_recoverable(error, call):
            raise
        call.run.listeners.emit_error(error)
        if journal:
            journal.note_skip(call)
        RunningStep(call).log.warning(f"{error.headline}; {'skipped' if on_failure == 'skip' else 'going on'}")
        return call.previous if on_failure == "skip" else as_output(error)


def check(action: Action, call: StepCall, *, on_failure: object) -> Any:
    if on_failure == "stop":
        return action(call)
    output = action(call.doubted(Reachability.MAY_FAIL))
    return either(output, call.previous if on_failure == "skip" else Unknown(), call.spec)


def as_output(error: StepError) -> dict[str, object]:
    return {"success": False, "error": error.reason}
