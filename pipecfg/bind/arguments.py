"""A step's arguments, matched to its strategy's parameters once, and filled in for each call."""

import re
from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import replace
from inspect import Parameter
from pathlib import Path
from types import UnionType
from typing import Annotated, NamedTuple, Union, cast, get_origin

from pipecfg.bind.coerce import ArgumentTypeError, coerce
from pipecfg.bind.scope import FROM_TABLE, Names
from pipecfg.bind.signature import Strategy, sql_fields, takes_named_sql, takes_sql, takes_table
from pipecfg.bind.values import from_user, to_user
from pipecfg.errors import UsageError
from pipecfg.protocols import StepContext, UnknownUntilRun
from pipecfg.security.confinement import guard
from pipecfg.spec.model import StepSpec
from pipecfg.spec.scalars import as_text
from pipecfg.spec.templates import FIELD, Placeholder, Scope, Template, resolve, sql_value
from pipecfg.storage.locations import SOME_VALUE, Location, public_url

Key = str | Placeholder | None  # under None stands a whole mapping of arguments, as in `rename: ${names}`

_OPEN_NAME = re.compile(r"""(?<![\w"`])["`][\w-]*\Z""")


class Binding(NamedTuple):
    """A step's values as the config has them, by parameter. An `input` of None means the previous output."""

    strategy: Strategy
    input: object
    arguments: Mapping[Key, object]
    errors: list[UsageError]

    def parameter(self, key: Key) -> Parameter:
        parameter = self.strategy.parameters.get(key) if isinstance(key, str) else None
        return parameter or cast(Parameter, self.strategy.rest)

    def takes_sql(self, key: Key) -> bool:
        return takes_sql(self.parameter(key))

    def resolve_input(self, previous: object, scope: Scope) -> object:
        return previous if self.input is None else from_user(resolve(self.input, scope))

    def coerce_input(self, value: object, context: StepContext) -> object:
        parameter = self.strategy.input
        return None if parameter is None else self._coerce(parameter.name, parameter, value, context)

    def resolve_arguments(self, scope: Scope, context: StepContext) -> dict[str, object]:
        """Return the arguments as the function gets them: templates filled in, and each fit for its annotation."""
        arguments: dict[str, object] = {}
        for key, value in self.arguments.items():
            arguments |= self.resolve_entry(key, value, scope, context)
        return arguments

    def resolve_entry(self, key: Key, value: object, scope: Scope, context: StepContext) -> dict[str, object]:
        """Return one entry of `arguments`, filled in and coerced. The entry under None may give several."""
        parameter = self.parameter(key)
        is_sql = takes_sql(parameter)
        if key is None:
            if not isinstance(mapping := resolve(value, scope), Mapping):
                raise UsageError(f"'{self.strategy.name}' takes a mapping, such as {{name: value}}")
            values = {as_text(name): sql_value(item) if is_sql else item for name, item in mapping.items()}
            return {name: self._coerce(name, parameter, item, context) for name, item in values.items()}
        name = as_text(resolve(key, scope))
        if isinstance(value, dict) and (fields := sql_fields(parameter)):
            value = {resolve(own, scope): _resolve_fields(item, fields, scope) for own, item in value.items()}
        elif value is not None or parameter.default is not None:
            value = _resolve_groups(value, scope) if takes_named_sql(parameter) else resolve(value, scope, sql=is_sql)
        if parameter.name not in self.strategy.locations or (value is None and parameter.default is None):
            return {name: self._coerce(name, parameter, value, context)}
        # A refusal comes before any other test of the value, which might tell something of what is out of bounds.
        text = self._coerce(name, parameter.replace(annotation=str), value, context)
        location = self._authorized_location(name, text, scope, context.folder)
        if location.writes and location.kind == "path" and scope.get(FROM_TABLE):
            _refuse_folders_from_cells(name, self.arguments[key], text, scope)
        self._coerce(name, parameter, value, context)
        return {name: location}

    def foresee_locations(self, scope: Scope, context: StepContext) -> list[Location]:
        """Return the step's locations before the run. One that only the run can tell is a pattern."""
        found = []
        for name in (name for name in self.strategy.locations if name in self.arguments):
            try:
                location = self.resolve_entry(name, self.arguments[name], scope, context)[name]
            except (UsageError, UnknownUntilRun):
                pattern = _pattern(self.arguments[name], scope)
                location = replace(self._make_location(name, pattern, scope, context.folder), known=False)
            if isinstance(location, Location) and "split_by" in self.arguments and FIELD.search(location.text):
                start = "./" if FIELD.match(location.text) else ""  # a leading * could be any folder
                location = replace(location, text=start + FIELD.sub("*", location.text), known=False)
            found += [location] if isinstance(location, Location) else []
        if (narrow := self.strategy.traits.locations) and not self.errors:
            with suppress(UsageError, UnknownUntilRun):  # the checker reports a fault by itself
                return narrow(self.resolve_arguments(scope, context)) or found
        return found

    def _authorized_location(self, name: str, value: object, scope: Scope, folder: Path) -> Location:
        try:
            text, resource = (value, None) if isinstance(value, str) else (getattr(value, "url", None), value)
            if not isinstance(text, str) or (resource and self.strategy.locations[name].kind != "database"):
                raise UsageError(
                    f"'{name}' cannot be this resource; only a database can be one, of type database", name
                )
            return replace(self._make_location(name, text, scope, folder), resource=resource).authorized()
        except UsageError as error:
            error.argument = name
            raise

    def _make_location(self, name: str, text: str, scope: Scope, folder: Path) -> Location:
        access = self.strategy.locations[name]
        table, query = (self.arguments.get(argument) if argument else None for argument in (access.table, access.query))
        table = None if table is None else _pattern(table, scope)
        query = _with_names(query, scope) if isinstance(query, Template) else query
        query = query if isinstance(query, str) else None
        table = None if table and "*" in table else table
        return Location(text, folder, access.writes, access.kind, table, query, argument=name)

    def _coerce(self, name: str, parameter: Parameter, value: object, context: StepContext) -> object:
        if value is None and parameter.default is None:
            return None
        declared, is_input = self.strategy.traits.declared, parameter is self.strategy.input
        try:
            if not declared and name not in self.strategy.locations:
                guard().argument(name, value, context.folder, handed_on=is_input and self.input is None)
            return coerce(value, parameter.annotation, context.path, from_user if declared else to_user)
        except UsageError as error:
            error.argument = name
            if isinstance(error, ArgumentTypeError):
                error.reword(f"the input {error}" if is_input else f"'{name}' {error}")
            raise


def _refuse_folders_from_cells(argument: str, template: object, path: object, scope: Scope) -> None:
    """Refuse a path that has other folders than it would if each cell of the loop's item were a plain name."""

    def plain(cell: object) -> object:
        return re.sub(r"[/\\]|^[.~]|^$", "_", cell) if isinstance(cell, str) else cell

    def folders(path: object) -> list[str]:
        parts = re.split(r"[/\\]", as_text(path))
        return [
            part if part in ("", ".", "..") or (not at and part[0] == "~") else "*" for at, part in enumerate(parts)
        ]

    item = scope["item"]
    for column, cell in item.items() if isinstance(item, dict) else [(None, item)]:
        if isinstance(cell, str) and plain(cell) != cell:
            harmless = {**item, column: plain(cell)} if isinstance(item, dict) else plain(cell)
            try:
                usual = resolve(template, Names({"item": harmless}, scope))
            except UsageError:  # the template takes the cell apart, and so chooses the folders itself
                continue
            if folders(usual) != folders(path):
                error = UsageError(
                    f"the cell '{cell}' would change the folder of {public_url(as_text(path))}; filter or mend it, "
                    "or replace its slashes, as `| replace('/', '-')` does"
                )
                error.argument = argument
                raise error


def _resolve_groups(value: object, scope: Scope) -> object:
    """Fill in names and mappings of SQL, such as `[country, {month: month(day)}]`."""
    if isinstance(value, list):
        return [_resolve_groups(item, scope) for item in value]
    return resolve(value, scope, sql=isinstance(value, dict))


def _resolve_fields(value: object, sql: Container[str], scope: Scope) -> object:
    """Fill in a mapping of which only these fields are SQL, such as a sheet's `highlight`."""
    if not isinstance(value, dict):
        return resolve(value, scope)
    return {resolve(field, scope): resolve(item, scope, sql=field in sql) for field, item in value.items()}


def _with_names(sql: Template, scope: Scope) -> str:
    """Return SQL with each `${}` filled in where it stands within a quoted name, and as `SOME_VALUE` elsewhere."""
    text = sql.pieces[0]
    for expression, piece in zip(sql.expressions, sql.pieces[1:], strict=True):
        is_name = _OPEN_NAME.search(text[-100:])
        value = _pattern(replace(sql, pieces=("", ""), expressions=(expression,)), scope) if is_name else "*"
        text += (value if re.fullmatch(r"[\w -]+", value) else SOME_VALUE) + piece
    return text


def _pattern(value: object, scope: Scope) -> str:
    """Return a value as text, with a * for each part that only the run can tell."""
    if isinstance(value, Template) and value.pieces != ("", ""):
        parts = (
            _pattern(replace(value, pieces=("", ""), expressions=(expression,)), scope)
            for expression in value.expressions
        )
        return value.pieces[0] + "".join(part + piece for part, piece in zip(parts, value.pieces[1:], strict=True))
    try:
        return as_text(resolve(value, scope))
    except (UsageError, UnknownUntilRun):
        return "*"


def bind(strategy: Strategy, step: StepSpec, *, opens_job: bool) -> Binding:
    """Match a step's arguments and shorthand to the parameters. What does not match goes into `errors`."""
    arguments: dict[Key, object] = dict(list(step.arguments.items()))
    input, errors = None, []
    others = strategy.argument_parameters
    named_input = strategy.input is not None and strategy.input.name in strategy.parameters
    if strategy.input and named_input:
        input = arguments.pop(strategy.input.name, None)
    if step.shorthand is not None:
        if strategy.input and not named_input and not others:
            arguments[None] = step.shorthand
        elif strategy.input and named_input and (not others or (opens_job and _needs_explicit_input(strategy.input))):
            input = step.shorthand
        elif others:
            arguments[others[0].name] = step.shorthand
        else:
            errors.append(UsageError(f"'{strategy.name}' takes no value"))
    for key in [] if strategy.rest else [name for name in arguments if name not in strategy.parameters]:
        name, takes = (
            key if isinstance(key, str) else "${…}",
            ", ".join(parameter.name for parameter in others) or "none",
        )
        error = UsageError(f"'{strategy.name}' has no argument '{name}' (it takes: {takes})", name, strategy.parameters)
        error.argument = name
        errors.append(error)
        del arguments[key]
    for name in strategy.locations:
        if get_origin(strategy.parameters[name].annotation) not in (Annotated, Union, UnionType):
            errors.append(UsageError(f"'{strategy.name}' is annotated wrongly: '{name}' can take only one location"))
    meant = {error.suggestion for error in errors}
    for left_out in (parameter for parameter in others if parameter.name not in arguments):
        if left_out.default is Parameter.empty and left_out.name not in meant:
            errors.append(UsageError(f"'{strategy.name}' needs the argument '{left_out.name}'"))
        elif left_out.name in strategy.locations and left_out.default not in (None, Parameter.empty):
            arguments[left_out.name] = left_out.default
    return Binding(strategy, input, arguments, errors)


def _needs_explicit_input(parameter: Parameter) -> bool:
    # A table step that opens a job works on the run's input, so its shorthand keeps its meaning.
    return parameter.default is Parameter.empty and not takes_table(parameter)
