"""The step loop: bind, call, hand on."""

from collections.abc import AsyncIterator, Mapping
from inspect import isasyncgen, isawaitable

from pipecfg.bind.arguments import bind
from pipecfg.bind.declared_columns import as_declared
from pipecfg.bind.values import from_user
from pipecfg.run.call import Call
from pipecfg.run.events import Event
from pipecfg.run.options import wrapped
from pipecfg.run.step_context import RunningStep
from pipecfg.spec.model import JobSpec


def perform(call: Call) -> object:
    """A step, or a job of them, inside its options."""
    action = _each_step if isinstance(call.step, JobSpec) else call_strategy
    options = options_of(call)
    return wrapped(action, options)(call) if options else action(call)


def options_of(call: Call) -> Mapping[str, object]:
    """A standard step gets no defaults: a skipped `filter` would let rows through."""
    step, session = call.step, call.session
    if (session.defaults or call.cached) and not isinstance(step, JobSpec) and not session.registry[step.name].standard:
        return {**session.defaults, **({"cache": True} if call.cached else {}), **step.options}
    return step.options


def _each_step(call: Call) -> object:
    assert isinstance(call.step, JobSpec)
    listeners, output, before = call.session.listeners, call.previous, None
    for step in call.step.steps:
        listeners.emit("before_step", Event(step, raw_input=output))
        output, before = perform(call.of(step, output, before)), step
        listeners.emit("after_step", Event(step, output))
    return output


def call_strategy(call: Call) -> object:
    if call.bound:
        return call.bound(call)
    session, scope, context = call.session, call.scope, RunningStep(call)
    with context.attribute_errors():
        strategy = session.registry[call.step.name]
        binding = bind(strategy, call.step, opens_job=call.before is None)
        context.input = binding.input_value(call.previous, scope)
        if call.before and call.previous is None and strategy.input and binding.input is None:
            context.hint = f" (the step before it, '{call.before.name}', returned nothing)"
        context.arguments = arguments = binding.prepared_arguments(scope, context)
        input = binding.prepared_input(context.input, context)
        if not strategy.traits.plans:
            session.flush()  # what it does may be seen, so all before it must have happened
            session.sources.clear()
        output = awaited(strategy.call(input, arguments, context), call)
        if strategy.traits.reads:
            source = arguments.get(strategy.traits.reads) or f"{arguments.get('table') or 'a query'} (database)"
            session.listeners.emit("after_read", Event(call.step, target=context.mask(str(source))))
        if output is None and call.one_record:
            output = input if binding.input is None and isinstance(input, dict) else call.previous
        output = from_user(output)
        return output if strategy.columns is None else as_declared(output, strategy.columns)


def awaited(output: object, call: Call) -> object:
    if isawaitable(output) or isasyncgen(output):
        return call.session.resources.wait(_listed(output) if isasyncgen(output) else output)
    return output


async def _listed(items: AsyncIterator[object]) -> list[object]:
    return [from_user(item) async for item in items]
