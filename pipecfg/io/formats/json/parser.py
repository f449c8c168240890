"""Parses JSON text into Python values that keep every digit and every key."""

import json
import re
from collections import Counter
from typing import Any

MAX_DEPTH = 64
TOO_DEEP = f"lists and records are nested over {MAX_DEPTH} deep, which is the limit"


class NumberText(str):
    """A number, as the text in which it is written."""


class InvalidJson(Exception):
    """The text is not JSON, or is ambiguous."""


def _record(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise InvalidJson(f"the key {key!r} appears twice in one object; rename or remove one")
    return record


_DECODER = json.JSONDecoder(
    object_pairs_hook=_record, parse_int=NumberText, parse_float=NumberText, parse_constant=NumberText
)
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def parse(text: str) -> Any:
    try:
        value = _DECODER.decode(text)
        if _SURROGATE.search(text):
            to_json_text(value).encode()
    except json.JSONDecodeError as error:
        raise InvalidJson(describe_syntax_error(error)) from None
    except UnicodeError:
        raise InvalidJson("a \\u escape stands for only half of a character") from None
    except RecursionError:
        raise InvalidJson(TOO_DEEP) from None
    return value


def describe_syntax_error(error: json.JSONDecodeError) -> str:
    ahead = error.doc[error.pos : error.pos + 30].splitlines()
    problem = error.msg.removesuffix(" at").removesuffix(" starting").partition(" (")[0]
    return f"this is not valid JSON: {problem[0].lower()}{problem[1:]} at {repr(ahead[0]) if ahead else 'the end'}"


def rows_of(value: Any) -> list[dict[str, Any]]:
    """Return the rows that a line, or an item of a file's array, stands for.

    >>> rows_of("a"), rows_of(["a", "b"]), rows_of([{"k": "a"}, {"k": "b"}])
    ([{'value': 'a'}], [{'column_1': 'a', 'column_2': 'b'}], [{'k': 'a'}, {'k': 'b'}])
    """
    if isinstance(value, dict):
        return [value]
    if not isinstance(value, list):
        return [{} if value is None else {"value": value}]
    if all(isinstance(item, dict) for item in value):
        return value
    return [{f"column_{number}": item for number, item in enumerate(value, 1)}]


def to_json_text(value: Any) -> str:
    """Return a parsed value as JSON text."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{to_json_text(key)}:{to_json_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(to_json_text, value)) + "]"
    return str(value) if isinstance(value, NumberText) else json.dumps(value, ensure_ascii=False)
