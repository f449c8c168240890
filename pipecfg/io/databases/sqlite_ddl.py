"""Edits the text of SQLite's CREATE statements, which is its only record of collations, checks and the like."""

import re
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise, takewhile

from pipecfg.errors import DataError

_TOKEN = re.compile(
    r"""--[^\n]* | /\*.*?\*/ | '(?:[^']|'')*' | "(?:[^"]|"")*" | `(?:[^`]|``)*` | \[[^\]]*\] | [\w$]+ | \S""",
    re.DOTALL | re.VERBOSE,
)
_AFTER_TYPE = re.compile("constraint|primary|not|null|unique|check|default|collate|references|generated|as", re.I)
_STRICT_TYPES = {"BIGINT": "INT", "BOOLEAN": "INT", "REAL": "REAL", "decimal": "REAL", "BLOB": "BLOB"}  # or else TEXT


def edit_table(sql: str, columns: Sequence[str], types: Mapping[str, str], dropped: Collection[str]) -> str:
    """Return a CREATE TABLE of these `columns` without the `dropped` ones, and with `types` changed or added.

    A constraint of the table goes with a column that it names. All else stays as it is written.

    >>> edit_table("create table t (a int not null, b, unique (b))", ["a", "b"], {"a": "TEXT", "c": "REAL"}, ["b"])
    'create table t (a TEXT not null, "c" REAL)'
    """
    head, parts, tail = _split(sql)
    types = allowed_types(sql, types)
    definitions = []
    for name, part in zip(columns, parts, strict=False):
        if name in dropped:
            continue
        if mentions(part, dropped):
            raise DataError(f"the definition of column '{name}' needs a column that the new rows lack")
        definitions.append(_with_type(part, types[name]) if name in types else part)
    definitions += [' "{}" {}'.format(name.replace('"', '""'), types[name]) for name in types if name not in columns]
    constraints = [part for part in parts[len(columns) :] if not mentions(part, dropped)]
    return head + ",".join([*definitions, *constraints]) + tail


def allowed_types(sql: str, types: Mapping[str, str]) -> Mapping[str, str]:
    """Return the types as the table of this CREATE TABLE takes them. A strict one knows only a few."""
    if not any(token[0].lower() == "strict" for token in _tokens(_split(sql)[2])):
        return types
    return {name: _STRICT_TYPES.get(sql_type.partition("(")[0], "TEXT") for name, sql_type in types.items()}


def mentions(sql: str, columns: Collection[str]) -> bool:
    """Return whether an index, a constraint or a column's definition uses one of its table's `columns`.

    >>> mentions('check ("B" > 0)', ["b"]), mentions("a date references other (b)", ["b", "date"])
    (True, False)
    """
    names = {column.lower() for column in columns}
    words = [token[0].lower() for token in _tokens(sql)]
    depth, foreign, in_where = 0, False, False
    for word, following in zip(words, [*words[1:], ""], strict=True):
        depth += (word == "(") - (word == ")")
        in_where |= word == "where"
        foreign = word == "references" or (foreign and word not in (")", "check", "as"))
        name = word[1:-1].replace(word[0] * 2, word[0]) if word[0] in '"`[' else word
        if (depth or in_where) and not foreign and following != "(" and name in names:
            return True
    return False


def _tokens(sql: str) -> list[re.Match[str]]:
    return [token for token in _TOKEN.finditer(sql) if not token[0].startswith(("--", "/*"))]


def _split(sql: str) -> tuple[str, list[str], str]:
    """Split a CREATE TABLE into the text before its definitions, each of them, and the text after them."""
    depth, marks = 0, []
    for token in _tokens(sql):
        depth += token[0] == "("
        if depth == 1 and token[0] in ("(", ",", ")"):
            marks.append(token)
        depth -= token[0] == ")"
    parts = [sql[before.end() : after.start()] for before, after in pairwise(marks)]
    return sql[: marks[0].end()], parts, sql[marks[-1].start() :]


def _with_type(definition: str, sql_type: str) -> str:
    """Return a column's definition with another type."""
    name, *rest = _tokens(definition)
    old_type = list(takewhile(lambda token: not _AFTER_TYPE.fullmatch(token[0]), rest))
    return f"{definition[: name.end()]} {sql_type} {definition[[name, *old_type][-1].end() :].lstrip(' ')}"
