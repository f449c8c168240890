"""Runs a job's steps: fills in each one's arguments, calls its strategy, and hands the output to the next."""

from collections.abc import AsyncIterator, Callable, Iterable
from functools import partial
from inspect import isasyncgen, isawaitable

from pipecfg.bind.pipeline import BoundJob, BoundStep, needs_effect
from pipecfg.bind.signature import Strategy, as_declared
from pipecfg.bind.values import from_user
from pipecfg.protocols import Table
from pipecfg.run.events import Event
from pipecfg.run.options import with_options
from pipecfg.run.state import Action, RunningStep, StepCall
from pipecfg.storage.locations import Location


def run_step(call: StepCall) -> object:
    """Run a step, or a job of them, inside its options, and return its output."""
    action: Action = _run_job if isinstance(call.step, BoundJob) else call_strategy
    options = call.step.options
    if call.cached and call.step.binding and not call.step.strategy.traits.declared:
        options = {"cache": True, **options}  # the default of a plain function in a job that is cached step by step
    action = with_options(action, options) if options else action
    return call.run.loads.run_step(action, call) if call.run.loads else action(call)


def _run_job(call: StepCall) -> object:
    assert isinstance(call.step, BoundJob)
    return call.run.loads.run_job(call) if call.run.loads else run_steps(call, call.step.steps, call.previous)


def run_steps(job: StepCall, steps: Iterable[BoundStep], previous: object) -> object:
    """Run these steps of a job, each on the output of the one before it, and return the last output."""
    emit = job.run.listeners.emit
    for step in steps:
        emit("before_step", Event(step.spec, raw_input=previous, strategy=step.strategy))
        previous = run_step(call := job.of(step, previous))
        emit("after_step", Event(step.spec, previous, call=call))
    return previous


def call_strategy(call: StepCall) -> object:
    """Fill in a step's input and arguments, and return what its strategy gives. Its options are left to the caller."""
    binding, scope = call.step.binding, call.scope
    assert binding
    strategy = binding.strategy
    with RunningStep(call) as context:
        context.input = binding.resolve_input(call.previous, scope)
        if call.step.follows and call.previous is None and strategy.input and binding.input is None:
            context.hint = f" (the step before it, '{call.step.follows}', returned nothing)"
        context.arguments = binding.resolve_arguments(scope, context)
        if not strategy.traits.declared:
            context.hint += _bare_names_hint([context.input, *context.arguments.values()], call)
        if not strategy.traits.lazy or (strategy.reads and call.run.pending.has_writes):
            call.run.pending.flush()  # it may see what earlier steps did, so they must have done it
        return at_most_once(context, partial(_invoke, context))


def at_most_once(context: RunningStep, invoke: Callable[[], object]) -> object:
    """Invoke a step, unless its effect is not wanted or has taken place in an earlier attempt at the run."""
    call, strategy = context.call, context.bound.strategy
    if call.muted and strategy.traits.declared and strategy.traits.passes_on and _only_acts(strategy):
        return context.input
    if call.muted and strategy.output_needs_effect(context.arguments):
        raise needs_effect(call.spec)
    if not strategy.has_effects:
        return invoke()
    invoke = partial(call.run.journal.around, context, invoke) if call.run.journal else invoke
    return call.run.loads.around(context, invoke) if call.run.loads else invoke()


def _invoke(context: RunningStep) -> object:
    """Call the strategy, tell the listeners what it has read, and return the output as the run keeps it."""
    call, binding, arguments = context.call, context.bound.binding, context.arguments
    assert binding
    strategy, run = binding.strategy, call.run
    input = binding.coerce_input(context.input, context)
    sources = [argument for argument in arguments.values() if isinstance(argument, Location) and not argument.writes]
    output = awaited(strategy.call(input, arguments, context), call)
    if output is None and call.one_record:
        output = input if binding.input is None and isinstance(input, dict) else call.previous
    output = from_user(output)
    if isinstance(output, Table) and isinstance(context.input, Table) and not strategy.traits.declared:
        output = output.with_readings_of(context.input)
    for source in sources:
        run.listeners.emit("after_read", Event(call.spec, target=context.mask(_label(source))))
        if run.journal:
            run.journal.note_read(call, source, output)
    return output if strategy.columns is None else as_declared(output, strategy.columns)


def _only_acts(strategy: Strategy) -> bool:
    """Return whether a step that hands its input on is there for an effect or a message, and not to test or to stop."""
    return strategy.has_effects or not (strategy.traits.lazy or strategy.traits.ends_run)


def _bare_names_hint(values: list[object], call: StepCall) -> str:
    """Return a hint for an error message if one of the values is a stored result's name as plain text."""
    hint = ""
    for name in values:
        if isinstance(name, str) and name in call.run.store.results:
            hint += f" (it got the text '{name}'; for that result, write context:{name})"
    return hint


def _label(source: Location) -> str:
    return f"{source.table or 'a query'} (database)" if source.kind == "database" else str(source)


def awaited(output: object, call: StepCall) -> object:
    """Return the output of an async function, or any other output as it is."""
    if isawaitable(output) or isasyncgen(output):
        return call.run.resources.wait(_collect(output) if isasyncgen(output) else output)
    return output


async def _collect(items: AsyncIterator[object]) -> list[object]:
    return [from_user(item) async for item in items]
