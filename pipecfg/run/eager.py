"""A lazy step only plans. An option that is about failure or time has to see its real work."""

from typing import Any

from pipecfg.bind.values import tables_in
from pipecfg.errors import CannotResume, StepError
from pipecfg.run.call import Action, StepCall
from pipecfg.run.step_context import RunningStep, replayable
from pipecfg.run.threads import Unstoppable


def run_eagerly(action: Action, call: StepCall) -> Any:
    """Run the action with its checks, writes and tables. If it fails, it leaves nothing in the store or pending."""
    pending, store = call.run.pending, call.run.store
    pending.flush()
    rejected = len(store.rejected)
    try:
        output = replayable(action(call), call)
        pending.flush()
        with RunningStep(call):
            for table in tables_in(output):
                if table is not call.previous:
                    table.force()
    except BaseException as error:
        pending.discard()
        del store.rejected[rejected:]
        if isinstance(error, StepError):
            store.roll_back(error.number)
        raise
    return output


def is_recoverable(error: StepError, call: StepCall) -> bool:
    """Return whether this call's `retry` or `on_failure` may handle the error, which may be an earlier step's."""
    return error.number >= call.number and not isinstance(error.__cause__, Unstoppable | CannotResume)
