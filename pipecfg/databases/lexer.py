"""Cuts a database's own SQL into words, texts, quoted names and gaps, with sqlglot's tokenizer for its dialect."""

from collections.abc import Collection
from functools import cache
from typing import TYPE_CHECKING, Literal, NamedTuple

from pipecfg.errors import UsageError

if TYPE_CHECKING:
    from sqlglot.tokens import Tokenizer

_SQLGLOT_NAMES = {"postgresql": "postgres", "mariadb": "mysql", "mssql": "tsql"}  # by SQLAlchemy's
_Kind = Literal["word", "gap", "text", "name", "prefixed"]  # a gap is space and comments; E'…' or X'…' is prefixed
_KINDS: dict[str, _Kind] = {"STRING": "text", "NATIONAL_STRING": "text", "HEREDOC_STRING": "text", "IDENTIFIER": "name"}


class Lexeme(NamedTuple):
    kind: _Kind
    sql: str  # as it is written
    content: str = ""  # without quotes and escapes

    @property
    def word(self) -> str:
        return self.sql.lower() if self.kind == "word" else ""


def lexemes(sql: str, dialect: str, modes: Collection[str] = ()) -> list[Lexeme]:
    """Return the pieces that together are the SQL. `modes` are those of MySQL's `sql_mode`.

    >>> [(lexeme.kind, lexeme.sql) for lexeme in lexemes(r"a # it's" + "\\n" + r"'b\\'c'", "mysql")]
    [('word', 'a'), ('gap', " # it's\\n"), ('text', "'b\\\\'c'")]
    """
    from sqlglot.errors import TokenError

    name = sqlglot_name(dialect)
    kind, sqlglot_dialect = _tokenizer(name, "ANSI_QUOTES" in modes, "NO_BACKSLASH_ESCAPES" in modes)
    try:
        tokens = kind(sqlglot_dialect).tokenize(sql)
    except TokenError:
        raise UsageError(
            "the SQL has a quote or a comment that is not closed, or a literal that is not valid"
        ) from None
    found, position = [], 0
    for token in tokens:
        if token.start > position:
            found.append(Lexeme("gap", sql[position : token.start]))
        other: _Kind = "prefixed" if token.token_type.name.endswith("_STRING") else "word"
        start, position = max(token.start, position), token.end + 1
        found.append(Lexeme(_KINDS.get(token.token_type.name, other), sql[start:position], token.text))
    return [*found, Lexeme("gap", sql[position:])] if position < len(sql) else found


def sqlglot_name(dialect: str) -> str:
    return _SQLGLOT_NAMES.get(dialect, dialect)


@cache
def _tokenizer(name: str, ansi_quotes: bool, no_backslash_escapes: bool) -> "tuple[type[Tokenizer], str]":
    """Return a dialect's tokenizer, made to give each word by itself, and the name under which sqlglot knows it."""
    from sqlglot.dialects.dialect import Dialect

    dialect = Dialect.get(name)
    base = (dialect or Dialect).tokenizer_class
    settings: dict[str, object] = {"KEYWORDS": {}, "COMMANDS": set()}
    if ansi_quotes:
        settings |= {"QUOTES": ["'"], "IDENTIFIERS": ["`", '"']}
    if no_backslash_escapes:
        settings |= {"STRING_ESCAPES": ["'", '"']}
    return type(base.__name__, (base,), settings), name if dialect else ""
