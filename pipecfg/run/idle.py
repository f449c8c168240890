"""With nothing new to load, a run changes nothing: the steps that would get only an empty batch are left out."""

from pipecfg.bind.pipeline import BoundJob
from pipecfg.bind.values import as_table
from pipecfg.run.call import StepCall
from pipecfg.run.events import Event
from pipecfg.run.step_context import RunningStep


def skip_the_rest(call: StepCall, first: int) -> object:
    """Leave out a job's steps from that place on. Their results, and the job's, are tables without rows or columns."""
    job, run = call.step, call.run
    assert isinstance(job, BoundJob)
    for step in job.steps[first:]:
        run.listeners.emit("on_skip", Event(step.spec))
    with RunningStep(call):
        empty = as_table([])
    for name in job.stores.keys() - run.store.results.keys() - {job.name}:
        run.store.put(name, empty)
    return empty
