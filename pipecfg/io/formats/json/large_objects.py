"""Takes the long lists out of one large object, such as `{"items": […]}`, so that their items are handled like rows."""

import json
import re
from dataclasses import dataclass, field

import polars as pl

from pipecfg.io.formats.json.nested import fields_of, with_fields

LARGE_BYTES = 256 << 10
LONG_LIST = 100  # items
ITEMS_AT_ONCE = 10_000

END_FINDER = json.JSONDecoder(parse_int=len, parse_float=len, object_pairs_hook=len)  # only finds where a value ends
_MARK = re.compile(r"[ \t\r\n]*([,:\[\]{}]?)[ \t\r\n]*")


@dataclass
class LargeObject:
    skeleton: str = ""  # the object with those lists empty
    lists: dict[tuple[str, ...], pl.Series] = field(default_factory=dict)  # the items' texts, by the keys on the way in

    def read(self, schema: dict[str, pl.DataType]) -> dict[str, pl.Series]:
        """Return these columns of the object's one row."""
        columns = {column.name: column.alias("") for column in pl.read_ndjson(self.skeleton.encode(), schema=schema)}
        for (name, *keys), items in self.lists.items():
            if name in columns:
                columns[name] = _with_list(columns[name], keys, items)
        return columns


def _with_list(values: pl.Series, keys: list[str], items: pl.Series) -> pl.Series:
    if keys:
        fields = fields_of(values)
        return with_fields(values, fields | {keys[0]: _with_list(fields[keys[0]], keys[1:], items)})
    assert isinstance(values.dtype, pl.List)
    texts = ('{"":' + items.slice(start, ITEMS_AT_ONCE) + "}" for start in range(0, len(items), ITEMS_AT_ONCE))
    parts = (pl.read_ndjson(text.str.join("\n")[0].encode(), schema={"": values.dtype.inner}) for text in texts)
    return pl.concat(parts).to_series().implode()


def take_apart(text: str) -> LargeObject | None:
    """Return the parts of a JSON object, or None if the text is anything else or has no long list."""
    found, kept = LargeObject(), [0]  # `kept` has the start and end of each part of the skeleton

    def mark(at: int, expected: str) -> tuple[str, int]:
        match = _MARK.match(text, at)
        if not (match and match[1] and match[1] in expected):
            raise ValueError(at)
        return match[1], match.end()

    def skip_object(at: int, path: tuple[str, ...]) -> int:
        sign, at = mark(at, "{")
        while sign != "}" and text[at] == '"':
            key, at = json.decoder.scanstring(text, at + 1)  # type: ignore[attr-defined]
            _, at = mark(at, ":")
            skip = {"{": skip_object, "[": skip_list}.get(text[at])
            sign, at = mark(skip(at, (*path, key)) if skip else END_FINDER.raw_decode(text, at)[1], ",}")
        return at if sign == "}" else mark(at, "}")[1]

    def skip_list(start: int, path: tuple[str, ...]) -> int:
        items, (sign, at) = [], mark(start, "[")
        if text[at] == "]":
            return at + 1
        while sign != "]":
            end = END_FINDER.raw_decode(text, at)[1]
            items.append(text[at:end])
            sign, at = mark(end, ",]")
        if len(items) >= LONG_LIST:
            found.lists[path] = pl.Series(items)
            kept.extend((start + 1, end))
        return at

    try:
        skip_object(0, ())
    except (ValueError, IndexError, RecursionError):  # the usual parser will say what is wrong
        return None
    found.skeleton = "".join(text[start:end] for start, end in zip(kept[::2], [*kept[1::2], len(text)], strict=True))
    return found if found.lists else None
