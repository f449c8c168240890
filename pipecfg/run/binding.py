"""A step's arguments matched to its strategy's parameters."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from inspect import Parameter
from typing import Any, get_args

from pipecfg.errors import Mistake
from pipecfg.protocols import Sql, StepContext
from pipecfg.run.conform import Misfit, conform
from pipecfg.run.strategy import Strategy, takes_table
from pipecfg.run.values import given, taken
from pipecfg.spec.model import Step
from pipecfg.spec.scalars import as_text
from pipecfg.spec.templates import Placeholder, Scope, resolve


@dataclass(frozen=True)
class Binding:
    """Values are as the config has them. An `input` of None means the previous output."""

    strategy: Strategy
    input: object
    arguments: Mapping[str, object]
    spread: Placeholder | None  # stands for a whole mapping of arguments, as in `rename: ${names}`
    mistakes: list[Mistake]

    def input_value(self, previous: object, scope: Scope) -> object:
        return previous if self.input is None else taken(resolve(self.input, scope))

    def prepared_input(self, value: object, context: StepContext) -> object:
        parameter = self.strategy.input
        return None if parameter is None else self.prepared(parameter.name, parameter, value, context)

    def prepared_argument(self, name: str, scope: Scope, context: StepContext) -> object:
        parameter, value = self.strategy.parameters.get(name) or self.strategy.rest, self.arguments[name]
        assert parameter
        if value is not None or parameter.default is not None:
            value = resolve(value, scope, sql=_takes_sql(parameter))
        return self.prepared(name, parameter, value, context)

    def prepared_arguments(self, scope: Scope, context: StepContext) -> dict[str, object]:
        arguments = {name: self.prepared_argument(name, scope, context) for name in self.arguments}
        if self.spread and (rest := self.strategy.rest):
            values = resolve(self.spread, scope)
            if not isinstance(values, Mapping):
                raise Mistake(f"'{self.strategy.name}' takes a mapping")
            for name, value in values.items():
                value = Sql(("", ""), (value,)) if _takes_sql(rest) else value
                arguments[as_text(name)] = self.prepared(as_text(name), rest, value, context)
        return arguments

    def prepared(self, name: str, parameter: Parameter, value: object, context: StepContext) -> object:
        if value is None and parameter.default is None:
            return None
        try:
            return conform(value, parameter.annotation, context.path, taken if self.strategy.standard else given)
        except Mistake as mistake:
            mistake.argument = name
            if isinstance(mistake, Misfit):
                subject = "the input" if parameter is self.strategy.input else f"'{name}'"
                mistake.args = (f"{subject} {mistake}",)
            raise


def bind(strategy: Strategy, step: Step, *, opens_job: bool) -> Binding:
    arguments, input, spread, mistakes = dict(step.arguments), None, None, []
    others = [each for each in strategy.parameters.values() if each is not strategy.input]
    named_input = strategy.input is not None and strategy.input.name in strategy.parameters
    if strategy.input and named_input:
        input = arguments.pop(strategy.input.name, None)
    if step.shorthand is not None:
        if strategy.input and not named_input:
            spread = step.shorthand if isinstance(step.shorthand, Placeholder) else None
            mistakes += [] if spread else [Mistake(f"'{strategy.name}' takes a mapping, such as {{name: value}}")]
        elif strategy.input and (not others or (opens_job and _needs_its_input_given(strategy.input))):
            input = step.shorthand
        elif others:
            arguments[others[0].name] = step.shorthand
        else:
            mistakes.append(Mistake(f"'{strategy.name}' takes no value"))
    unknown = [] if strategy.rest else [name for name in arguments if name not in strategy.parameters]
    for name in unknown:
        takes = ", ".join(each.name for each in others) or "none"
        mistake = Mistake(f"'{strategy.name}' has no argument '{name}' (it takes: {takes})", name, strategy.parameters)
        mistake.argument = name
        mistakes.append(mistake)
        del arguments[name]
    meant = {mistake.suggestion for mistake in mistakes}
    for each in others:
        if each.default is Parameter.empty and each.name not in arguments and each.name not in meant:
            mistakes.append(Mistake(f"'{strategy.name}' needs the argument '{each.name}'"))
    return Binding(strategy, input, arguments, spread, mistakes)


def _needs_its_input_given(parameter: Parameter) -> bool:
    # A standard table step that opens a job works on the run's input, so its shorthand keeps its meaning.
    return parameter.default is Parameter.empty and not takes_table(parameter)


def _takes_sql(parameter: Parameter) -> bool:
    try:
        return _mentions_sql(parameter.annotation)
    except TypeError:  # cannot be hashed, so it is none of ours
        return False


@cache
def _mentions_sql(annotation: Any) -> bool:
    return annotation is Sql or any(map(_mentions_sql, get_args(annotation)))
