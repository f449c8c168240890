"""Placeholders: the parts of a config that stand for other values, such as `${…}` and `context:NAME`.

They are picked out once, when the config is loaded. So text that arrives later, from data or
from the command line, can never be taken for one.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from pipecfg.errors import UsageError
from pipecfg.protocols import Sql, Table, UnknownUntilRun
from pipecfg.security.redaction import SECRETS
from pipecfg.spec.document import MAX_DEPTH, line_of
from pipecfg.spec.scalars import BOOLEAN_WORDS, as_text

if TYPE_CHECKING:
    from pipecfg.spec.sandbox import JinjaExpression

Scope = Mapping[str, Any]
RESOURCES = " resources"  # their key in a scope, which no template can spell
MAX_TEXT = 10_000_000
FIELD = re.compile(r"\{([^{}]*)\}")  # in a path with `split_by`: stands for each value of a column

_REFERENCE = re.compile(r"(context|resource):(\S.*)")
_OPENING = re.compile(r"\$?\$\{")
_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[{}]""", re.DOTALL)


@dataclass(frozen=True)
class Placeholder(ABC):
    line: int | None

    @property
    @abstractmethod
    def names(self) -> frozenset[str]:
        """The names that it reads from the scope."""

    @property
    @abstractmethod
    def references(self) -> frozenset[str] | None:
        """The paths that it reads from `context`, or None if it may read any."""

    @abstractmethod
    def value(self, scope: Scope) -> object: ...

    def sql(self, scope: Scope) -> Sql:
        return sql_value(self.value(scope))

    def with_nulls(self) -> object:
        """Return it as SQL in which each value is null."""
        return sql_value(None)


@dataclass(frozen=True)
class ContextReference(Placeholder):
    """A `context:NAME.KEY…`, which names a stored result or an environment value."""

    path: str

    @property
    def names(self) -> frozenset[str]:
        return frozenset()

    @property
    def references(self) -> frozenset[str]:
        return frozenset([self.path])

    def value(self, scope: Scope) -> object:
        name = referenced_name(self.path, scope["context"])
        value = scope["context"][name]
        for key in self.path[len(name) :].split(".")[1:]:
            if isinstance(value, Table):
                value = value.column(key)
                continue
            if not isinstance(value, Mapping):
                raise UsageError(f"context:{self.path} asks for '{key}' of something that is not a mapping", key)
            keys = {as_text(known): known for known in value}
            if key not in keys:
                raise UsageError(f"context:{self.path}: there is no key '{key}'", key, keys)
            value = value[keys[key]]
        return value


class ResourceReference(ContextReference):
    """A `resource:NAME`."""

    @property
    def references(self) -> frozenset[str]:
        return frozenset()

    def value(self, scope: Scope) -> object:
        return scope[RESOURCES][self.path]


def referenced_name(path: str, names: Mapping[str, object]) -> str:
    """Return the name that `NAME.KEY…` starts with. A name may hold dots itself."""
    for name in path_prefixes(path):
        if name in names:
            return name
    first = path.partition(".")[0]
    raise UsageError(f"there is no stored result or environment value '{first}'", first, names)


def path_prefixes(path: str) -> Iterator[str]:
    """Yield `a.b.c`, then `a.b`, then `a`."""
    while path:
        yield path
        path = path.rpartition(".")[0]


@dataclass(frozen=True)
class Template(Placeholder):
    """Text with `${…}` in it. `expressions[i]` stands between `pieces[i]` and `pieces[i + 1]`."""

    pieces: tuple[str, ...]
    expressions: tuple["JinjaExpression | _NameExpression", ...]

    @property
    def names(self) -> frozenset[str]:
        return frozenset().union(*(expression.names for expression in self.expressions))

    @property
    def references(self) -> frozenset[str] | None:
        paths = [expression.references for expression in self.expressions]
        return None if None in paths else frozenset().union(*filter(None, paths))

    def value(self, scope: Scope) -> object:
        if self.pieces == ("", ""):
            return self.expressions[0](scope)
        parts, size = [self.pieces[0]], 0
        for expression, piece in zip(self.expressions, self.pieces[1:], strict=True):
            parts += as_text(expression(scope)), piece
            size += len(parts[-2])
            if size > MAX_TEXT:
                raise UsageError(f"this text is too large: the limit is {MAX_TEXT:,} characters")
        return "".join(parts)

    def sql(self, scope: Scope) -> Sql:
        return Sql(self.pieces, tuple(_to_builtin(expression(scope)) for expression in self.expressions))

    def with_nulls(self) -> Sql:
        return Sql(self.pieces, (None,) * len(self.expressions))


@dataclass(frozen=True)
class InvalidPlaceholder(ContextReference):
    """Replaces, during the check, a placeholder that has a fault or is not needed. It has no value."""

    original: Placeholder | None = None

    def with_nulls(self) -> object:
        return self.original.with_nulls() if self.original else super().with_nulls()

    @property
    def references(self) -> frozenset[str]:
        return frozenset()

    def value(self, scope: Scope) -> object:
        raise UnknownUntilRun


def parse_placeholders(value: object, line: int | None, report: Callable[[UsageError], None]) -> Any:
    """Return a copy of a config's value in which each template and reference is a `Placeholder`."""

    def report_invalid(error: UsageError, line: int | None) -> InvalidPlaceholder:
        error.line = line
        report(error)
        return InvalidPlaceholder(line, "")

    def copy(value: object, line: int | None, depth: int) -> object:
        if depth > MAX_DEPTH:
            raise UsageError(f"nested too deeply: the limit is {MAX_DEPTH} levels")
        if isinstance(value, dict):
            keys = ((key, line_of(value, key, line)) for key in value)
            return {copy(key, key_line, depth): copy(value[key], key_line, depth + 1) for key, key_line in keys}
        if isinstance(value, list):
            return [copy(item, line_of(value, index, line), depth + 1) for index, item in enumerate(value)]
        try:
            return _parse_text(value, line) if isinstance(value, str) else value
        except UsageError as error:
            return report_invalid(error, line)

    try:
        return copy(value, line, 0)
    except UsageError as error:
        return report_invalid(error, line)


def parse_condition(value: object, line: int | None, report: Callable[[UsageError], None]) -> Any:
    """Parse a condition as `parse_placeholders` does, but take text for an expression even without `${}`."""
    if (
        isinstance(value, str)
        and "${" not in value
        and value.lower() not in BOOLEAN_WORDS
        and not _REFERENCE.fullmatch(value)
    ):
        value = f"${{{value}}}"
    condition = parse_placeholders(value.strip() if isinstance(value, str) else value, line, report)
    if isinstance(condition, Template) and condition.pieces != ("", ""):
        error = UsageError("a condition is one expression: leave out the ${} around its names")
        error.line = line
        report(error)
        return InvalidPlaceholder(line, "")
    return condition


def _parse_text(text: str, line: int | None) -> object:
    if "${" not in text:
        found = _REFERENCE.fullmatch(text)
        return (ContextReference if found[1] == "context" else ResourceReference)(line, found[2]) if found else text
    pieces, expressions, position = [""], [], 0
    while opening := _OPENING.search(text, position):
        pieces[-1] += text[position : opening.start()]
        position = opening.end()
        if opening[0] == "$${":
            pieces[-1] += "${"
            continue
        end = _closing_brace(text, position)
        expressions.append(_parse_expression(text[position:end]))
        pieces.append("")
        position = end + 1
    pieces[-1] += text[position:]
    if expressions and re.match(r"context:(?! )", pieces[0]):
        raise UsageError("a reference cannot hold a template; write ${context[…]} to choose a result by name")
    return Template(line, tuple(pieces), tuple(expressions)) if expressions else pieces[0]


class _NameExpression(NamedTuple):
    """An expression that is only a name. It is the most common kind, and needs no import of Jinja."""

    text: str
    names: frozenset[str]
    references: frozenset[str] = frozenset()

    def __call__(self, scope: Scope) -> object:
        return scope[self.text]


def _parse_expression(text: str) -> "JinjaExpression | _NameExpression":
    if text.isidentifier() and text.lower() not in ("true", "false", "none", "not", "context"):
        return _NameExpression(text, frozenset([text]))
    from pipecfg.spec.sandbox import compile_expression

    return compile_expression(text)


def _closing_brace(text: str, start: int) -> int:
    depth = 1
    for token in _TOKEN.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if not depth:
            return token.start()
    raise UsageError("a ${ is never closed; write $${ to mean those two characters")


def placeholders(value: object) -> Iterator[Placeholder]:
    """Yield every placeholder in a value."""
    if isinstance(value, Placeholder):
        yield value
    elif isinstance(value, dict | list):
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from placeholders(item)


def resolve(value: object, scope: Scope, *, sql: bool = False) -> Any:
    """Return the value with its placeholders filled in. With `sql`, each scalar becomes `Sql`."""
    if isinstance(value, Placeholder):
        try:
            resolved = value.sql(scope) if sql else value.value(scope)
        except UsageError as error:
            error.line = error.line or value.line
            raise
        if isinstance(resolved, Sql) and SECRETS in scope:
            scope[SECRETS].note_sql(resolved.values)
        return resolved
    if isinstance(value, dict):
        return {resolve(key, scope): resolve(item, scope, sql=sql) for key, item in value.items()}
    if isinstance(value, list):
        return [resolve(item, scope, sql=sql) for item in value]
    if not sql or isinstance(value, Sql):
        return value
    return Sql((as_text(value),)) if isinstance(value, str | int | float) else sql_value(value)


def sql_value(value: object) -> Sql:
    return Sql(("", ""), (_to_builtin(value),))


def _to_builtin(value: Any) -> object:
    """Convert NumPy's numbers and arrays, and a Series, to Python's built-in types."""
    if isinstance(value, list):
        return list(map(_to_builtin, value))
    convert = getattr(value, "tolist", None) or getattr(value, "to_list", None)
    return convert() if convert else value
