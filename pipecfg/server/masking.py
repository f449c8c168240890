"""Mask the secrets that a run has read in its result, and change nothing else."""

import json
import re
from typing import Any

import polars as pl

from pipecfg.run.to_json import to_json
from pipecfg.security.redaction import MASK, Secrets

_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|-?\d[\d.eE+-]*')


def mask_text(text: str, secrets: Secrets) -> str:
    for spelling in _longest_first(secrets):
        text = text.replace(spelling, MASK)
    return text


def mask_bytes(data: bytes, secrets: Secrets) -> bytes:
    for spelling in _longest_first(secrets):
        data = data.replace(spelling.encode(errors="surrogateescape"), MASK.encode())
    return data


def to_masked_json(value: object, secrets: Secrets) -> str:
    def mask_token(match: re.Match[str]) -> str:
        text = json.loads(match[0]) if match[0].startswith('"') else match[0]
        return match[0] if (masked := mask_text(text, secrets)) == text else to_json(masked)

    return _TOKEN.sub(mask_token, to_json(value)) if secrets.spellings else to_json(value)


def mask_frame(frame: pl.DataFrame, secrets: Secrets) -> pl.DataFrame:
    if not (spellings := _longest_first(secrets)):
        return frame
    columns: dict[str, pl.Series] = {}
    for column in frame:
        name = mask_text(column.name, secrets)
        while name in columns:
            name += "*"
        if column.dtype.is_numeric() and column.cast(pl.String).is_in(spellings).any():
            column = column.cast(pl.String)
        columns[name] = column.to_frame("it").select(_mask_expression(pl.col("it"), column.dtype, secrets)).to_series()
    return pl.DataFrame(columns)


def _mask_expression(value: pl.Expr, dtype: Any, secrets: Secrets) -> pl.Expr:
    if dtype == pl.String:
        for spelling in _longest_first(secrets):
            value = value.str.replace_all(spelling, MASK, literal=True)
    elif dtype == pl.Binary:
        return value.map_elements(lambda data: mask_bytes(data, secrets), pl.Binary)
    elif isinstance(dtype, pl.List | pl.Array):
        return value.cast(pl.List(dtype.inner)).list.eval(_mask_expression(pl.element(), dtype.inner, secrets))
    elif isinstance(dtype, pl.Struct) and dtype.fields:
        fields = (_mask_expression(value.struct[index], each.dtype, secrets) for index, each in enumerate(dtype.fields))
        names = (mask_text(each.name, secrets) for each in dtype.fields)
        return pl.when(value.is_not_null()).then(pl.struct(map(pl.Expr.alias, fields, names)))
    return value


def _longest_first(secrets: Secrets) -> list[str]:
    return sorted(secrets.spellings, key=len, reverse=True)
