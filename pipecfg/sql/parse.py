"""Parses SQL text into sqlglot nodes. It needs no columns, so syntax errors are found first."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, ClassVar

from sqlglot import exp
from sqlglot.dialects.duckdb import DuckDB
from sqlglot.errors import ParseError, TokenError
from sqlglot.parsers.duckdb import DuckDBParser
from sqlglot.tokenizer_core import Token, TokenType

from pipecfg.errors import UsageError
from pipecfg.protocols import Sql
from pipecfg.tables.expr.overloads import check_arity
from pipecfg.tables.expr.signatures import ALIASES, FUNCTION_NAMES, PERCENTILES

TOO_DEEP = "the expression is nested too deeply; split it into several columns"

# Stands in for a `${}` while the text is cut into tokens. Unicode keeps these two characters out of all text.
_PARAMETER_MARKER = re.compile("\ufdd0(\\d+)\ufdd1")
_QUOTED = (TokenType.STRING, TokenType.IDENTIFIER, TokenType.BYTE_STRING, TokenType.HEREDOC_STRING)
_TYPED_LITERAL_PREFIXES = (TokenType.DATE, TokenType.TIMESTAMP, TokenType.TIMESTAMPNTZ, TokenType.TIMESTAMPTZ)
_KEYWORD_FUNCTIONS = ("CAST", "TRY_CAST", "EXTRACT", "TRIM", "SUBSTRING", "POSITION")


class _Tokenizer(DuckDB.Tokenizer):
    IDENTIFIERS: ClassVar = ['"', "`"]
    COMMANDS: ClassVar = set()  # or a column named `show` would swallow the rest


class _Parser(DuckDBParser):
    """Leaves each call as it was typed (`exp.Anonymous`), where sqlglot would rewrite it for other dialects."""

    FUNCTIONS: ClassVar = {}
    EXTRACT_FUNCTIONS: ClassVar = {}
    FUNCTION_PARSERS: ClassVar = {name: DuckDBParser.FUNCTION_PARSERS[name] for name in _KEYWORD_FUNCTIONS}
    PLACEHOLDER_PARSERS: ClassVar = {TokenType.PLACEHOLDER: lambda self: exp.Placeholder(this=self._prev.text)}

    def _parse_table_part(self, schema: bool = False) -> exp.Expr | None:
        """Parse quoted text as a string, so that it cannot pass for a table's name."""
        return self._parse_string() or super()._parse_table_part(schema)

    def _parse_interval(self, *_: Any, **__: Any) -> exp.Interval | None:
        """Parse an interval and keep its text whole. sqlglot would drop the time from '1 day 02:00'."""
        start = self._index
        if not self._match(TokenType.INTERVAL):
            return None
        count = self._parse_primary() or self._parse_placeholder()
        if count is None and self._curr and self._curr.token_type in (TokenType.DASH, TokenType.VAR):
            count = self._parse_unary()
        if count is None:
            self._retreat(start)
            return None
        has_unit = self._curr and self._curr.text.upper() in self.dialect.VALID_INTERVAL_UNITS
        has_unit = has_unit or (self._curr and self._curr.token_type == TokenType.VAR and not count.is_string)
        return exp.Interval(this=count, unit=self._parse_var(any_token=True) if has_unit else None)


def parse(sql: Sql) -> exp.Expr:
    """Parse one column expression."""
    node = parse_sql(sql, exp.Condition)
    if node.find(exp.Query):
        raise UsageError("an expression cannot hold a subquery; use a join or the sql step", "select")
    if shift := node.find(exp.BitwiseRightShift, exp.BitwiseLeftShift):  # which is how sqlglot reads `a > > 1`
        sign = ">" if isinstance(shift, exp.BitwiseRightShift) else "<"
        raise UsageError(f"broken SQL near '{sign}': there are two in a row", sign)
    check_calls(node)
    return node


def parse_sql(sql: Sql, into: type[exp.Expr] | None = None) -> exp.Expr:
    """Parse a statement, or the part of one that `into` names.

    A `${}` outside quotes becomes an `exp.Placeholder`, whose value `parameter_value` returns.
    """
    if any("\ufdd0" in piece for piece in sql.pieces):
        raise UsageError("the SQL holds U+FDD0, which is not a character")
    text = sql.pieces[0] + "".join(f"\ufdd0{index}\ufdd1{piece}" for index, piece in enumerate(sql.pieces[1:]))
    try:
        tokens = _insert_parameters(_Tokenizer(dialect="duckdb").tokenize(text), sql.values)
        if not tokens:
            raise UsageError("the expression is empty")
        parser = _Parser(dialect="duckdb")
        nodes = parser.parse_into(into, tokens, text) if into else parser.parse(tokens, text)
    except TokenError:
        raise UsageError(f"a quote or comment is never closed in: {_excerpt(text)}") from None
    except ParseError as error:
        if _is_recursion_error(error):
            raise UsageError(TOO_DEEP) from None
        word = _excerpt(error.errors[0].get("highlight") or "") if error.errors else ""
        raise UsageError(f"broken SQL near '{word}' in: {_excerpt(text)}{_syntax_hint(tokens)}", word or None) from None
    except RecursionError:
        raise UsageError(TOO_DEEP) from None
    if len(nodes) != 1 or nodes[0] is None:
        raise UsageError(f"expected one expression or query, but found: {_excerpt(text)}")
    for placeholder in nodes[0].find_all(exp.Placeholder):
        if not placeholder.name.isdigit():
            raise UsageError("SQL parameters are not supported; write a value as ${name}", "?")
        placeholder.meta["value"] = sql.values[int(placeholder.name)]
    return nodes[0]


def parameter_value(placeholder: exp.Expr) -> object:
    return placeholder.meta["value"]


def check_calls(node: exp.Expr) -> None:
    """Raise UsageError for an unknown function or a wrong number of arguments."""
    for called in node.find_all(exp.Anonymous):
        if called.name.lower() not in FUNCTION_NAMES:
            names = [*FUNCTION_NAMES, "if", *map(str.lower, _KEYWORD_FUNCTIONS)]
            raise UsageError(f"unknown function '{called.name}'", called.name, names)
        if not isinstance(called.parent, exp.WithinGroup | exp.Dot):
            check_arity(function_name(called), len(call_arguments(called)), called.name)


def function_name(node: exp.Expr) -> str:
    """Return the canonical name of the called function, as `signatures` lists it."""
    name = node.name.lower()
    return PERCENTILES.get(name) or ALIASES.get(name, name)


def call_arguments(node: exp.Expr) -> list[exp.Expr]:
    """Return a call's arguments, without the DISTINCT, ORDER BY and IGNORE NULLS that sqlglot wraps around them."""
    arguments = []
    for argument in node.expressions:
        while isinstance(argument, exp.Order | exp.IgnoreNulls | exp.RespectNulls):
            argument = argument.this
        arguments += argument.expressions if isinstance(argument, exp.Distinct) else [argument] if argument else []
    return arguments


def _insert_parameters(tokens: list[Token], values: Sequence[object]) -> list[Token]:
    """Put the `${}` values into the tokens. Doing so after tokenizing means that no value can end a token."""
    for before, token in zip([None, *tokens], tokens, strict=False):
        if not _PARAMETER_MARKER.search(token.text):
            continue
        whole = _PARAMETER_MARKER.fullmatch(token.text)
        if token.token_type in _QUOTED or (whole and before and before.token_type in _TYPED_LITERAL_PREFIXES):
            token.token_type = TokenType.STRING
            token.text = _PARAMETER_MARKER.sub(lambda mark: str(values[int(mark[1])]), token.text)
        elif whole:
            token.token_type, token.text = TokenType.PLACEHOLDER, whole[1]
        else:
            message = (
                f"a ${{}} is a value, so it cannot be part of the word {_excerpt(token.text)}; quote it to make text"
            )
            raise UsageError(message, _PARAMETER_MARKER.sub("", token.text) or None)
    return tokens


def _is_recursion_error(error: BaseException | None) -> bool:
    while error is not None and not isinstance(error, RecursionError):
        error = error.__cause__ or error.__context__
    return error is not None


def _syntax_hint(tokens: Sequence[Token]) -> str:
    kinds = [token.token_type for token in tokens]
    if kinds.count(TokenType.L_PAREN) != kinds.count(TokenType.R_PAREN):
        return "; its brackets do not match"
    if TokenType.SELECT in kinds:
        return ""
    if len(kinds) == 1 or any(pair == (TokenType.VAR, TokenType.VAR) for pair in pairwise(kinds)):
        return "; text goes in 'single quotes', and an unusual column name in \"double quotes\""
    return ""


def _excerpt(text: str) -> str:
    text = " ".join(_PARAMETER_MARKER.sub("${…}", text).split())
    return text if len(text) <= 200 else f"{text[:200]}…"
