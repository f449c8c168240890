"""Results without the secrets that their run has read. All else in them stays as it is."""

import json
import re
from typing import Any

import polars as pl

from pipecfg.run.to_json import to_json
from pipecfg.security.redaction import MASK, Secrets

_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|-?\d[\d.eE+-]*')


def masked_text(text: str, secrets: Secrets) -> str:
    for spelling in _longest_first(secrets):
        text = text.replace(spelling, MASK)
    return text


def masked_bytes(data: bytes, secrets: Secrets) -> bytes:
    for spelling in _longest_first(secrets):
        data = data.replace(spelling.encode(errors="surrogateescape"), MASK.encode())
    return data


def masked_json(value: object, secrets: Secrets) -> str:
    def token(found: re.Match[str]) -> str:
        text = json.loads(found[0]) if found[0].startswith('"') else found[0]
        return found[0] if (masked := masked_text(text, secrets)) == text else to_json(masked)

    return _TOKEN.sub(token, to_json(value)) if secrets.spellings else to_json(value)


def masked_frame(frame: pl.DataFrame, secrets: Secrets) -> pl.DataFrame:
    if not (spellings := _longest_first(secrets)):
        return frame
    columns: dict[str, pl.Series] = {}
    for column in frame:
        name = masked_text(column.name, secrets)
        while name in columns:
            name += "*"
        if column.dtype.is_numeric() and column.cast(pl.String).is_in(spellings).any():
            column = column.cast(pl.String)
        columns[name] = column.to_frame("it").select(_masked(pl.col("it"), column.dtype, secrets)).to_series()
    return pl.DataFrame(columns)


def _masked(value: pl.Expr, dtype: Any, secrets: Secrets) -> pl.Expr:
    if dtype == pl.String:
        for spelling in _longest_first(secrets):
            value = value.str.replace_all(spelling, MASK, literal=True)
    elif dtype == pl.Binary:
        return value.map_elements(lambda data: masked_bytes(data, secrets), pl.Binary)
    elif isinstance(dtype, pl.List | pl.Array):
        return value.cast(pl.List(dtype.inner)).list.eval(_masked(pl.element(), dtype.inner, secrets))
    elif isinstance(dtype, pl.Struct) and dtype.fields:
        fields = (_masked(value.struct[index], each.dtype, secrets) for index, each in enumerate(dtype.fields))
        names = (masked_text(each.name, secrets) for each in dtype.fields)
        return pl.when(value.is_not_null()).then(pl.struct(map(pl.Expr.alias, fields, names)))
    return value


def _longest_first(secrets: Secrets) -> list[str]:
    return sorted(secrets.spellings, key=len, reverse=True)
