"""A step's arguments matched to its strategy's parameters."""

from collections.abc import Mapping
from dataclasses import dataclass
from inspect import Parameter
from typing import cast

from toolz import merge

from pipecfg.bind.coerce import ArgumentTypeError, coerce
from pipecfg.bind.signature import Strategy, takes_sql, takes_table
from pipecfg.bind.values import from_user, to_user
from pipecfg.errors import UsageError
from pipecfg.protocols import StepContext
from pipecfg.security.confinement import guard
from pipecfg.spec.model import StepSpec
from pipecfg.spec.scalars import as_text
from pipecfg.spec.templates import Placeholder, Scope, resolve, sql_value

Key = str | Placeholder | None  # under None stands a whole mapping of arguments, as in `rename: ${names}`


@dataclass(frozen=True)
class Binding:
    """Values are as the config has them. An `input` of None means the previous output."""

    strategy: Strategy
    input: object
    arguments: Mapping[Key, object]
    mistakes: list[UsageError]

    def parameter(self, key: Key) -> Parameter:
        parameter = self.strategy.parameters.get(key) if isinstance(key, str) else None
        return parameter or cast(Parameter, self.strategy.rest)

    def takes_sql(self, key: Key) -> bool:
        return takes_sql(self.parameter(key))

    def input_value(self, previous: object, scope: Scope) -> object:
        return previous if self.input is None else from_user(resolve(self.input, scope))

    def prepared_input(self, value: object, context: StepContext) -> object:
        parameter = self.strategy.input
        return None if parameter is None else self.prepared(parameter.name, parameter, value, context)

    def prepared_entry(self, key: Key, scope: Scope, context: StepContext) -> dict[str, object]:
        value, parameter = self.arguments[key], self.parameter(key)
        if key is None:
            mapping = resolve(value, scope)
            if not isinstance(mapping, Mapping):
                raise UsageError(f"'{self.strategy.name}' takes a mapping, such as {{name: value}}")
            values = {
                as_text(name): sql_value(each) if takes_sql(parameter) else each for name, each in mapping.items()
            }
            return {name: self.prepared(name, parameter, each, context) for name, each in values.items()}
        name = as_text(resolve(key, scope))
        if value is not None or parameter.default is not None:
            value = resolve(value, scope, sql=takes_sql(parameter))
        return {name: self.prepared(name, parameter, value, context)}

    def prepared_arguments(self, scope: Scope, context: StepContext) -> dict[str, object]:
        return dict(merge(self.prepared_entry(key, scope, context) for key in self.arguments))

    def prepared(self, name: str, parameter: Parameter, value: object, context: StepContext) -> object:
        if value is None and parameter.default is None:
            return None
        try:
            handed_on = parameter is self.strategy.input and self.input is None
            guard().argument(self.strategy, name, value, context.folder, handed_on=handed_on)
            return coerce(value, parameter.annotation, context.path, from_user if self.strategy.standard else to_user)
        except UsageError as mistake:
            mistake.argument = name
            if isinstance(mistake, ArgumentTypeError):
                subject = "the input" if parameter is self.strategy.input else f"'{name}'"
                mistake.args = (f"{subject} {mistake}",)
            raise


def bind(strategy: Strategy, step: StepSpec, *, opens_job: bool) -> Binding:
    arguments: dict[Key, object] = dict(list(step.arguments.items()))
    input, mistakes = None, []
    others = [each for each in strategy.parameters.values() if each is not strategy.input]
    named_input = strategy.input is not None and strategy.input.name in strategy.parameters
    if strategy.input and named_input:
        input = arguments.pop(strategy.input.name, None)
    if step.shorthand is not None:
        if strategy.input and not named_input and not others:
            arguments[None] = step.shorthand
        elif strategy.input and named_input and (not others or (opens_job and _needs_its_input_given(strategy.input))):
            input = step.shorthand
        elif others:
            arguments[others[0].name] = step.shorthand
        else:
            mistakes.append(UsageError(f"'{strategy.name}' takes no value"))
    unknown = [] if strategy.rest else [name for name in arguments if name not in strategy.parameters]
    for key in unknown:
        name = key if isinstance(key, str) else "${…}"
        takes = ", ".join(each.name for each in others) or "none"
        mistake = UsageError(
            f"'{strategy.name}' has no argument '{name}' (it takes: {takes})", name, strategy.parameters
        )
        mistake.argument = name
        mistakes.append(mistake)
        del arguments[key]
    meant = {mistake.suggestion for mistake in mistakes}
    for each in others:
        if each.default is Parameter.empty and each.name not in arguments and each.name not in meant:
            mistakes.append(UsageError(f"'{strategy.name}' needs the argument '{each.name}'"))
    return Binding(strategy, input, arguments, mistakes)


def _needs_its_input_given(parameter: Parameter) -> bool:
    # A standard table step that opens a job works on the run's input, so its shorthand keeps its meaning.
    return parameter.default is Parameter.empty and not takes_table(parameter)
