"""A lazy step only plans. An option that is about failure or time has to see its real work."""

from typing import Any

from pipecfg.bind.values import tables_in
from pipecfg.errors import StepError
from pipecfg.run.call import Action, Call
from pipecfg.run.step_context import RunningStep, replayable
from pipecfg.run.threads import Unstoppable


def run_eagerly(action: Action, call: Call) -> Any:
    """The action, with its checks, writes and tables computed. If it fails, it leaves nothing behind."""
    session = call.session
    session.flush()
    rejected = len(session.rejected)
    try:
        output = replayable(action(call), call)
        session.flush()
        with RunningStep(call).attribute_errors():
            for table in tables_in(output):
                if table is not call.previous:
                    table.force()
    except BaseException as error:
        session.pending.clear()
        del session.rejected[rejected:]
        if isinstance(error, StepError):
            session.forget_since(error.number)
        raise
    return output


def is_recoverable(error: StepError, call: Call) -> bool:
    """Not if it is an earlier step's, which only came to light in this call."""
    return error.number >= call.number and not isinstance(error.__cause__, Unstoppable)
