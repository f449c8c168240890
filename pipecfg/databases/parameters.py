"""Turns each `${}` of a user's query into a bound parameter. The SQL is the database's own, so it is not parsed."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal

from pipecfg.databases.lexer import Lexeme, lexemes
from pipecfg.errors import UsageError
from pipecfg.protocols import VALUE_MARKER, Sql
from pipecfg.spec.scalars import as_text

_PLACEHOLDERS = {"qmark": "?", "format": "%s", "pyformat": "%s", "numeric_dollar": "${}", "null": "null"}
_BEFORE_TABLE = re.compile(
    r"(\.|\b(?<!distinct )(from|join|into|update|table|view|schema|exists|truncate|references|index|rename to)"
    r"|\bindex [^;(]+ on)\Z"
)
_ROUTINE = re.compile(r"create (\w+ ){0,2}(trigger|function|procedure)\b")
_LITERAL_TYPES = ("date", "time", "timestamp", "timestamptz", "interval")
_MYSQL_TYPES = {"time": "time(6)", "timestamp": "datetime(6)"}  # as a cast names them
_UNITS = ("year", "month", "day", "hour", "minute", "second")
_LONG_LIST = 1000  # a longer one is bound as one value, since a statement takes only so many


class _LongList(list[object]):
    """The items after an `in`, as one parameter."""


def bind_parameters(query: Sql, dialect: str, paramstyle: str, modes: Collection[str] = ()) -> tuple[str, list[object]]:
    """Return the statement, with placeholders in the driver's `paramstyle`, and the values to bind.

    The style `null` gives a statement that needs no values. `modes` are those of MySQL's `sql_mode`.

    >>> query = Sql(("select '?' where a like '%", "%' and b in ", ""), ("it's", [1, 2]))
    >>> bind_parameters(query, "sqlite", "qmark")
    ("select '?' where a like ? and b in (?, ?)", ["%it's%", 1, 2])
    """
    if not query.values:
        return query.with_markers(), []
    binder = _Binder(lexemes(query.with_markers(), dialect, modes), query.values, dialect)
    text = binder.statement()
    if binder.parameters and "format" in paramstyle:
        text = text.replace("%", "%%")
    placeholder = _PLACEHOLDERS.get(paramstyle, ":{}")
    return re.sub(VALUE_MARKER, lambda marker: placeholder.format(marker["index"]), text), binder.parameters


def split_statements(
    sql: Sql, dialects: Sequence[str] = ("postgresql", "sqlite"), modes: Collection[str] = ()
) -> list[Sql]:
    """Return each statement without the comments before it, as the first dialect that can read the SQL finds them.

    SQL that none can read is one statement, and its database will say what is wrong.

    >>> list(map(str, split_statements(Sql(("select ';'; -- ;\\n create trigger t begin select 1; end;",)))))
    ["select ';'", 'create trigger t begin select 1; end']
    """
    text = sql.with_markers()
    for dialect in dialects:
        with suppress(UsageError):
            return [from_markers(statement, sql.values) for statement in _statements(lexemes(text, dialect, modes))]
    return [sql]


def from_markers(text: str, values: Sequence[object]) -> Sql:
    """Return the SQL of a text that has some of the markers of SQL with these values."""
    parts = re.split(VALUE_MARKER, text)
    return Sql(tuple(parts[::2]), tuple(values[int(index)] for index in parts[1::2]))


def _statements(found: Sequence[Lexeme]) -> list[str]:
    statements: list[list[Lexeme]] = [[]]
    depth, previous = 0, ""  # of the `begin` of a trigger or a function, and of `case`
    for lexeme in found:
        word = lexeme.word
        if previous == "end":  # MySQL's `end if` closes no `begin`, and its `end case` opens nothing
            depth += word in ("if", "loop", "while", "repeat")
        else:
            depth += word == "case" or (word == "begin" and bool(_ROUTINE.match(_words(statements[-1]))))
        previous = previous if lexeme.kind == "gap" else word
        depth -= word == "end" and depth > 0
        if word == ";" and not depth:
            statements.append([])
        elif statements[-1] or lexeme.kind != "gap":
            statements[-1].append(lexeme)
    return ["".join(lexeme.sql for lexeme in statement).strip() for statement in statements if statement]


def _words(found: Sequence[Lexeme]) -> str:
    """Return the SQL in lower case, with one space between any two pieces, and ? for each one in quotes."""
    return " ".join(lexeme.word or "?" for lexeme in found if lexeme.kind != "gap")


class _Binder:
    """Rewrites one statement. In the result, each marker has the number of a parameter."""

    def __init__(self, found: Sequence[Lexeme], values: Sequence[object], dialect: str) -> None:
        self.parameters: list[object] = []
        self._found, self._values = found, values
        self._dialect = "mysql" if dialect == "mariadb" else dialect
        self._sql = [lexeme.sql for lexeme in found]
        self._solid = [place for place, lexeme in enumerate(found) if lexeme.kind != "gap"]

    def statement(self) -> str:
        for place, lexeme in enumerate(self._found):
            if lexeme.kind == "gap" and re.search(VALUE_MARKER, lexeme.sql):
                if self._dialect == "mysql" and re.search(r"/\*M?!", lexeme.sql):
                    raise UsageError("a ${} cannot stand in a /*! … */ comment, which the server runs")
                self._sql[place] = re.sub(VALUE_MARKER, " ", lexeme.sql)
        for number, place in enumerate(self._solid):
            if marker := re.search(VALUE_MARKER, (lexeme := self._found[place]).sql):
                if lexeme.kind == "prefixed":
                    raise UsageError(f"a ${{}} cannot stand in {lexeme.sql[0].upper()}'…' text; join the two with ||")
                if lexeme.kind == "word":
                    self._sql[place] = self._bare(number, self._values[int(marker["index"])])
                else:
                    self._sql[place] = self._quoted(number)
        return "".join(self._sql)

    def _word(self, number: int) -> str:
        """Return a word in lower case, by its number among the pieces that are no gaps."""
        return self._found[self._solid[number]].word if 0 <= number < len(self._solid) else ""

    def _drop(self, *numbers: int) -> None:
        for number in numbers:
            self._sql[self._solid[number]] = ""

    def _add(self, value: object) -> str:
        if value is None:
            return "null"
        arrays = self._dialect == "postgresql"
        self.parameters.append(value if isinstance(value, _LongList) else _to_builtin(value, arrays=arrays))
        return f"\ufdd0{len(self.parameters)}\ufdd1"

    def _follows_a_word(self, number: int) -> bool:
        place = self._solid[number]
        return bool(place and re.search(r"\w\Z", self._found[place - 1].word))

    def _bare(self, number: int, value: object) -> str:
        if not re.fullmatch(VALUE_MARKER, self._word(number)) or self._follows_a_word(number):
            raise UsageError("a ${} is a value, so it cannot be part of a name; quote it to make text")
        if self._word(number - 1) == "in":
            return self._in_list(number - 1, value)
        if [self._word(number + step) for step in (-2, -1, 1)] == ["in", "(", ")"]:
            self._drop(number - 1, number + 1)
            return self._in_list(number - 2, value)
        is_untyped = self._word(number + 1) == "is" and isinstance(value, str) and self._dialect == "postgresql"
        return f"cast({self._add(value)} as text)" if is_untyped else self._add(value)

    def _in_list(self, number: int, value: object) -> str:
        """Return what follows the `in` with this number, or what takes its place."""
        items = value if isinstance(value, list | tuple) else [value]
        if len(items) > _LONG_LIST and self._dialect in ("postgresql", "sqlite"):
            items = _LongList(_to_builtin(item, arrays=False) for item in items)
        if self._dialect == "postgresql" and (not items or isinstance(items, _LongList)):
            is_negated = self._word(number - 1) == "not"
            self._drop(*range(number - is_negated, number + 1))
            array = self._add(_of_one_type(list(items))) if items else "'{}'"
            return f"{'<> all' if is_negated else '= any'}({array})"
        if isinstance(items, _LongList) and not any(isinstance(item, bytes | float | Decimal) for item in items):
            return f"(select +value from json_each({self._add(items)}))"  # JSON might change those
        if not items and self._dialect != "sqlite":
            return f"(select null{' from dual' * (self._dialect in ('mysql', 'oracle'))} where 1 = 0)"
        return f"({', '.join(map(self._add, items))})"

    def _quoted(self, number: int) -> str:
        lexeme = self._found[self._solid[number]]
        inner = re.sub(VALUE_MARKER, lambda marker: as_text(self._values[int(marker["index"])]), lexeme.content)
        if (lexeme.kind == "name" or lexeme.sql[0] == '"') and self._names_a_table(number):
            if re.search("[\0\ufdd0]", inner) or (self._dialect == "postgresql" and len(inner.encode()) > 63):
                raise UsageError(f"{inner!r} cannot be a name in the database")
            mark = "`" if self._dialect == "mysql" or lexeme.sql[0] == "`" else '"'
            return mark + inner.replace(mark, mark * 2) + mark
        kind = self._word(number - 1) if lexeme.kind == "text" else ""
        if kind not in _LITERAL_TYPES or (kind, self._dialect) == ("interval", "mysql"):
            return " " * self._follows_a_word(number) + self._add(inner)
        self._drop(number - 1)
        if self._dialect == "sqlite":
            return self._add(inner)
        has_one_unit = kind == "interval" and self._word(number + 1) in _UNITS and self._word(number + 2) != "to"
        if has_one_unit and re.fullmatch(r"[-+]?[0-9]+", inner):  # a cast would take the bare number for seconds
            inner += f" {self._word(number + 1)}"
            self._drop(number + 1)
        return f"cast({self._add(inner)} as {_MYSQL_TYPES.get(kind, kind) if self._dialect == 'mysql' else kind})"

    def _names_a_table(self, number: int) -> bool:
        """Return whether a quoted name stands where no value can. Elsewhere SQLite would take it for a name or text."""
        before = _words([self._found[place] for place in self._solid[max(number - 12, 0) : number]])
        return bool(_BEFORE_TABLE.search(before)) or self._word(number + 1) == "."


def _of_one_type(items: list[object]) -> list[object]:
    """Return items that can be an array. Mixed ones become decimals, or else text, which the server converts."""
    classes = set(map(type, items)) - {type(None)}
    if len(classes) <= 1:
        return items
    convert = Decimal if classes <= {int, float, Decimal} else str
    return [None if item is None else convert(as_text(item)) for item in items]


def _to_builtin(value: object, *, arrays: bool) -> object:
    """Return the value as a built-in type. Drivers go by the exact class, and a config's numbers are subclasses."""
    if isinstance(value, bool | date | time | timedelta | Decimal | bytes | None):
        return value
    for builtin in (int, float, str):
        if isinstance(value, builtin):
            return builtin(value)
    if arrays and isinstance(value, list | tuple):
        return [_to_builtin(item, arrays=True) for item in value]
    raise UsageError(f"a ${{}} in a query is a single value, or a list after `in`, but not a {type(value).__name__}")
