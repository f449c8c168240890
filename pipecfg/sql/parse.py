"""Parses SQL text into sqlglot nodes. It needs no columns, so syntax errors are found first."""

import re
from collections.abc import Sequence
from decimal import Decimal
from itertools import pairwise
from typing import Any, ClassVar

import polars as pl
from sqlglot import exp
from sqlglot.dialects.duckdb import DuckDB
from sqlglot.errors import ParseError, TokenError
from sqlglot.parsers.duckdb import DuckDBParser
from sqlglot.tokenizer_core import Token, TokenType

from pipecfg.engines.duckdb import database
from pipecfg.engines.duckdb.database import literal_sql, quote_name
from pipecfg.errors import UsageError
from pipecfg.expressions.literals import literal
from pipecfg.expressions.overloads import check_arity
from pipecfg.expressions.signatures import ALIASES, FUNCTION_NAMES, PERCENTILES
from pipecfg.expressions.tree import UnknownSyntax, Unsupported
from pipecfg.protocols import VALUE_MARKER, Sql
from pipecfg.text import truncate

TOO_DEEP = "the expression is nested too deeply; split it into several columns"

_PARAMETER_MARKER = re.compile(VALUE_MARKER)
_QUOTED = (TokenType.STRING, TokenType.IDENTIFIER, TokenType.BYTE_STRING, TokenType.HEREDOC_STRING)
_TYPED_LITERAL_PREFIXES = (TokenType.DATE, TokenType.TIMESTAMP, TokenType.TIMESTAMPNTZ, TokenType.TIMESTAMPTZ)
_KEYWORD_FUNCTIONS = ("CAST", "TRY_CAST", "EXTRACT", "TRIM", "SUBSTRING", "POSITION", "OVERLAY")
# By the names that other databases have for them. A similar name would be a wrong guess.
_EQUIVALENTS = {
    name: call
    for names, call in {
        "to_char to_varchar date_format format_date format_timestamp": "strftime(day, '%Y-%m')",
        "to_date str_to_date parse_date parse_timestamp": "strptime(text, '%d.%m.%Y')",
        "to_number": "cast(text as float)",
    }.items()
    for name in names.split()
}
_TAKES_LAMBDA = re.compile("(list_|array_)?(transform|apply|filter|reduce)|columns", re.IGNORECASE)
_OPENERS = (TokenType.L_PAREN, TokenType.L_BRACKET, TokenType.L_BRACE)
_CLOSERS = (TokenType.R_PAREN, TokenType.R_BRACKET, TokenType.R_BRACE)
_JSON_ARROW = TokenType.HASH_ARROW  # a kind of token that DuckDB has no use for


class _Tokenizer(DuckDB.Tokenizer):
    IDENTIFIERS: ClassVar = ['"', "`"]
    COMMANDS: ClassVar = set()  # or a column named `show` would swallow the rest


class _Parser(DuckDBParser):
    """Leaves each call as it was typed (`exp.Anonymous`), where sqlglot would rewrite it for other dialects."""

    FUNCTIONS: ClassVar = {}
    ARRAY_CONSTRUCTORS: ClassVar = {"ARRAY": exp.Array}  # `list(x)[1]` is an item of an aggregate
    EXTRACT_FUNCTIONS: ClassVar = {}
    FUNCTION_PARSERS: ClassVar = {name: DuckDBParser.FUNCTION_PARSERS[name] for name in _KEYWORD_FUNCTIONS}
    PLACEHOLDER_PARSERS: ClassVar = {TokenType.PLACEHOLDER: lambda self: exp.Placeholder(this=self._prev.text)}
    COLUMN_OPERATORS: ClassVar = {
        kind: build for kind, build in DuckDBParser.COLUMN_OPERATORS.items() if kind != _JSON_ARROW
    }
    JSON_OPERATORS: ClassVar[dict[TokenType, Any]] = {
        _JSON_ARROW: lambda self, *sides: exp.Anonymous(this="json_extract", expressions=list(sides)),
        TokenType.DARROW: lambda self, *sides: exp.Anonymous(this="json_extract_string", expressions=list(sides)),
    }

    def _parse_table_part(self, schema: bool = False) -> exp.Expr | None:
        """Parse quoted text as a string, so that it cannot pass for a table's name."""
        return self._parse_string() or super()._parse_table_part(schema)

    def _parse_map(self) -> Any:
        """Parse `map {…}[key]` as an item of the map. sqlglot would make a map of the item."""
        found = super()._parse_map()
        if not (isinstance(found, exp.ToMap) and isinstance(item := found.this, exp.Bracket)):
            return found
        entries = next(part for part in item.dfs() if not isinstance(part, exp.Bracket))
        entries.replace(exp.ToMap(this=entries.copy()))
        return item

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
    check_calls(node)
    return node


def parse_sql(sql: Sql, into: type[exp.Expr] | None = None) -> exp.Expr:
    """Parse a statement, or the part of one that `into` names.

    A `${}` outside quotes becomes an `exp.Placeholder`, whose value `parameter_value` returns.
    """
    text, tokens = _tokenize(sql)
    _mark_json_arrows(tokens)
    try:
        parser = _Parser(dialect="duckdb")
        nodes = parser.parse_into(into, tokens, text) if into else parser.parse(tokens, text)
    except ParseError as error:
        if _is_recursion_error(error):
            raise UsageError(TOO_DEEP) from None
        word = _excerpt(error.errors[0].get("highlight") or "") if error.errors else ""
        raise Unsupported(
            f"broken SQL near '{word}' in: {_excerpt(text)}{_syntax_hint(tokens)}", word or None
        ) from None
    except RecursionError:
        raise UsageError(TOO_DEEP) from None
    if len(nodes) != 1 or nodes[0] is None:
        raise UsageError(f"expected one expression or query, but found: {_excerpt(text)}")
    for placeholder in nodes[0].find_all(exp.Placeholder):
        if not placeholder.name.isdigit():
            raise UsageError("SQL parameters are not supported; write a value as ${name}", "?")
        placeholder.meta["value"] = sql.values[int(placeholder.name)]
    return _unchain_calls(nodes[0])


def for_duckdb(sql: Sql) -> str:
    """Return the SQL as it was written, but without comments or backticks, and with each `${}` as a constant."""
    text, tokens = _tokenize(sql)
    words: list[str] = []
    for index, token in enumerate(tokens):
        word, kinds = (
            text[token.start : token.end + 1],
            [previous.token_type for previous in tokens[max(index - 2, 0) : index]],
        )
        if token.token_type == TokenType.PLACEHOLDER and token.text.isdigit():
            word = f" {_constant(sql.values[int(token.text)], kinds)} "
        elif _PARAMETER_MARKER.search(word):
            word = f" {literal_sql(token.text)} "
        elif word.startswith("`"):
            word = quote_name(token.text)
        gap = text[tokens[index - 1].end + 1 : token.start] if index else ""
        words += gap if gap.isspace() else " " * bool(gap), word
    return "".join(words).strip().rstrip("; \n")


def _constant(value: object, before: Sequence[TokenType]) -> str:
    """Return a `${}` as SQL. `before` has the kinds of the two tokens that precede it."""
    if not isinstance(value, list | tuple):
        constant = literal_sql(literal(value).value)
        if isinstance(value, Decimal) and isinstance(dtype := literal(value).type, pl.Decimal):  # which stays one
            constant = f"cast({constant} as decimal({dtype.precision}, {dtype.scale}))"
        if before[-1:] in ([TokenType.ORDER_BY], [TokenType.GROUP_BY]):  # where a number would be a position
            return f"coalesce({constant})"
        return f"({constant})" if before[-1:] in ([TokenType.INTERVAL], [TokenType.IN]) else constant
    items = ", ".join(_constant(item, []) for item in value)
    if before[-1:] == [TokenType.IN]:
        return f"({items or 'select null where false'})"
    return items or "select null where false" if before == [TokenType.IN, TokenType.L_PAREN] else f"[{items}]"


def _tokenize(sql: Sql) -> tuple[str, list[Token]]:
    text = sql.with_markers()
    try:
        tokens = _insert_parameters(_Tokenizer(dialect="duckdb").tokenize(text), sql.values)
    except TokenError:
        raise UsageError(f"a quote or comment is never closed in: {_excerpt(text)}") from None
    if not tokens:
        raise UsageError("the expression is empty")
    _check_tokens(tokens)
    return text, tokens


def _check_tokens(tokens: Sequence[Token]) -> None:
    """Refuse the slips that a parser would let pass."""
    kinds = [None, *(token.token_type for token in tokens), None]
    for index, (one, other) in enumerate(pairwise(tokens), 1):
        before, *pair, after = kinds[index - 1 : index + 3]
        if pair in ([TokenType.GT] * 2, [TokenType.LT] * 2) and other.start > one.end + 1:
            raise UsageError(f"broken SQL near '{one.text}': there are two in a row", one.text)
        sign = one if pair[1] == TokenType.NULL else other if pair[0] == TokenType.NULL else None
        is_bare = after != TokenType.DCOLON if sign is one else before not in (TokenType.IS, TokenType.NOT)
        if sign and is_bare and sign.token_type in (TokenType.EQ, TokenType.NEQ):
            test = "is null" if sign.token_type == TokenType.EQ else "is not null"
            raise UsageError(f"`{sign.text} null` is never true, whatever the value is; write `{test}`", "null")


def _mark_json_arrows(tokens: Sequence[Token]) -> None:
    """Tell `->` on JSON from that of a lambda, which is the first in an argument of a function that takes one."""
    expected = [(False, False)]  # for each open bracket: whether its function takes a lambda, and one may start here
    for before, token in pairwise([tokens[0], *tokens]):
        takes_lambda, may_start = expected[-1]
        if token.token_type in _OPENERS:
            expected.append((bool(_TAKES_LAMBDA.fullmatch(before.text)),) * 2)
        elif token.token_type in _CLOSERS:
            expected = expected[:-1] or expected
        elif token.token_type == TokenType.COMMA:
            expected[-1] = takes_lambda, takes_lambda
        elif token.token_type in (TokenType.ARROW, TokenType.COLON):
            expected[-1] = takes_lambda, False
            if token.token_type == TokenType.ARROW and not may_start:
                token.token_type = _JSON_ARROW


def _unchain_calls(root: exp.Expr) -> exp.Expr:
    """Rewrite each `x.f(y)` as `f(x, y)`."""
    for dot in reversed(list(root.find_all(exp.Dot))):
        if isinstance(called := dot.expression, exp.Anonymous) and not isinstance(dot.parent, exp.Table):
            parts = dot.this.parts if isinstance(dot.this, exp.Dot) else [dot.this]
            is_name = all(isinstance(part, exp.Identifier) for part in parts) and not dot.find_ancestor(exp.Lambda)
            value = exp.column(*parts[::-1]) if is_name else dot.this
            called.set("expressions", [value, *called.expressions])
            root = called.pop() if dot is root else root
            dot.replace(called)
    return root


def column_names(sql: Sql) -> list[str]:
    """Return the columns that an expression names, as it spells them."""
    return [column.parts[0].name for column in parse(sql).find_all(exp.Column)]


def parameter_value(placeholder: exp.Expr) -> object:
    return placeholder.meta["value"]


def check_calls(node: exp.Expr) -> None:
    """Raise UsageError for an unknown function or a wrong number of arguments."""
    for called in node.find_all(exp.Anonymous):
        count = len(call_arguments(called))
        if called.name.lower() not in FUNCTION_NAMES:
            check_function(called.name)
        elif not isinstance(called.parent, exp.WithinGroup):
            try:
                check_arity(function_name(called), count, called.name)
            except Unsupported as error:
                theirs = database.functions().get(called.name.lower())
                if not theirs or theirs.arities.isdisjoint([count, None]):
                    raise UsageError(str(error), error.near) from None


def check_function(name: str) -> None:
    """Raise UsageError unless DuckDB has the function and a pipeline may call it."""
    if database.is_refused(name):
        raise UsageError(
            f"{name} is not allowed: SQL reaches no file, setting or variable; pass a value as ${{}}", name
        )
    if name.lower() not in database.functions() and name.lower() not in FUNCTION_NAMES:
        if call := _EQUIVALENTS.get(name.lower()):
            raise UsageError(f"unknown function '{name}'; write it like {call}", name)
        others = sorted(known for known in database.functions() if not database.is_refused(known))
        raise UsageError(
            f"unknown function '{name}'", name, [*FUNCTION_NAMES, *map(str.lower, _KEYWORD_FUNCTIONS), *others]
        )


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
    return truncate(" ".join(_PARAMETER_MARKER.sub("${…}", text).split()), 200)


def unsupported(node: exp.Expr) -> UsageError:
    word = "*" if isinstance(node, exp.Star) else node.key
    return UnknownSyntax(f"{word} is not supported here", word)
