"""JSON text to Python values that keep every digit and every key."""

import json
import re
from collections import Counter
from typing import Any

MAX_DEPTH = 64
TOO_DEEP = f"lists and records are nested over {MAX_DEPTH} deep, which is the limit"


class Numeral(str):
    """A number as it is spelled."""


class Broken(Exception):
    """Text that is not JSON, or means two things."""


def _record(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise Broken(f"the key {key!r} appears twice in one object; rename or remove one")
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_record, parse_int=Numeral, parse_float=Numeral, parse_constant=Numeral)
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def parse(text: str) -> Any:
    try:
        value = _DECODER.decode(text)
        if _SURROGATE.search(text):
            spelled(value).encode()
    except json.JSONDecodeError as error:
        raise Broken(not_json(error)) from None
    except UnicodeError:
        raise Broken("a \\u escape stands for only half of a character") from None
    except RecursionError:
        raise Broken(TOO_DEEP) from None
    return value


def not_json(error: json.JSONDecodeError) -> str:
    ahead = error.doc[error.pos : error.pos + 30].splitlines()
    problem = error.msg.removesuffix(" at").removesuffix(" starting").partition(" (")[0]
    return f"this is not valid JSON: {problem[0].lower()}{problem[1:]} at {repr(ahead[0]) if ahead else 'the end'}"


def rows_of(value: Any) -> list[dict[str, Any]]:
    """The rows that a line, or an item of a file's array, stands for.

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


def spelled(value: Any) -> str:
    """A parsed value as JSON text again."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{spelled(key)}:{spelled(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(spelled, value)) + "]"
    return str(value) if isinstance(value, Numeral) else json.dumps(value, ensure_ascii=False)
