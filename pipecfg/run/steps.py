"""The step loop: fill in the arguments, call, hand on."""

from collections.abc import AsyncIterator, Mapping
from inspect import isasyncgen, isawaitable

from pipecfg.bind.declared_columns import as_declared
from pipecfg.bind.pipeline import BoundJob
from pipecfg.bind.values import from_user
from pipecfg.io.locations import Location
from pipecfg.run.call import StepCall
from pipecfg.run.events import Event
from pipecfg.run.options import with_options
from pipecfg.run.step_context import RunningStep


def run_step(call: StepCall) -> object:
    """Run a step, or a job of them, inside its options, and return its output."""
    action = _run_each_step if isinstance(call.step, BoundJob) else call_strategy
    options = options_of(call)
    return with_options(action, options)(call) if options else action(call)


def options_of(call: StepCall) -> Mapping[str, object]:
    step = call.step
    if call.cached and step.binding and not step.strategy.traits.declared:
        return {"cache": True, **step.options}
    return step.options


def _run_each_step(call: StepCall) -> object:
    assert isinstance(call.step, BoundJob)
    listeners, output = call.run.listeners, call.previous
    for step in call.step.steps:
        listeners.emit("before_step", Event(step.spec, raw_input=output, strategy=step.strategy))
        output = run_step(call.of(step, output))
        listeners.emit("after_step", Event(step.spec, output))
    return output


def call_strategy(call: StepCall) -> object:
    binding, scope = call.step.binding, call.scope
    assert binding
    strategy = binding.strategy
    with RunningStep(call) as context:
        context.input = binding.resolve_input(call.previous, scope)
        if call.step.follows and call.previous is None and strategy.input and binding.input is None:
            context.hint = f" (the step before it, '{call.step.follows}', returned nothing)"
        context.arguments = arguments = binding.resolve_arguments(scope, context)
        if not strategy.traits.declared:
            context.hint += _bare_names_hint([context.input, *arguments.values()], call)
        input = binding.coerce_input(context.input, context)
        sources = [each for each in arguments.values() if isinstance(each, Location) and not each.writes]
        if not strategy.traits.lazy or (sources and call.run.pending.has_writes):
            call.run.pending.flush()  # it may see what earlier steps did, so they must have done it
        output = awaited(strategy.call(input, arguments, context), call)
        for source in sources:
            call.run.listeners.emit("after_read", Event(call.spec, target=context.mask(_label(source))))
        if output is None and call.one_record:
            output = input if binding.input is None and isinstance(input, dict) else call.previous
        output = from_user(output)
        return output if strategy.columns is None else as_declared(output, strategy.columns)


def _bare_names_hint(values: list[object], call: StepCall) -> str:
    names = (each for each in values if isinstance(each, str) and each in call.run.store.results)
    return "".join(f" (it got the text '{name}'; for that result, write context:{name})" for name in names)


def _label(source: Location) -> str:
    return f"{source.table or 'a query'} (database)" if source.kind == "database" else str(source)


def awaited(output: object, call: StepCall) -> object:
    """Return the output of an async function, or any other output as it is."""
    if isawaitable(output) or isasyncgen(output):
        return call.run.resources.wait(_collect(output) if isasyncgen(output) else output)
    return output


async def _collect(items: AsyncIterator[object]) -> list[object]:
    return [from_user(item) async for item in items]
