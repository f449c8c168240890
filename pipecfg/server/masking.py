"""Mask the secrets that a run has read in its result, and change nothing else.

If SQL was given one, any value may be made from it, so its fragments are masked too.
"""

import json
import re
from functools import partial
from typing import Any

import polars as pl

from pipecfg.run.to_json import to_json
from pipecfg.security.redaction import MASK, Secrets

_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|-?\d[\d.eE+-]*')


def mask_text(text: str, secrets: Secrets) -> str:
    if secrets.in_sql:
        return secrets.mask_parts(text, is_data=True)
    for spelling in _longest_first(secrets):
        text = text.replace(spelling, MASK)
    return text


def mask_bytes(data: bytes, secrets: Secrets) -> bytes:
    if secrets.in_sql:
        return mask_text(data.decode(errors="surrogateescape"), secrets).encode(errors="surrogateescape")
    for spelling in _longest_first(secrets):
        data = data.replace(spelling.encode(errors="surrogateescape"), MASK.encode())
    return data


def to_masked_json(value: object, secrets: Secrets) -> str:
    def mask_token(match: re.Match[str]) -> str:
        text = json.loads(match[0]) if match[0].startswith('"') else match[0]
        return match[0] if (masked := mask_text(text, secrets)) == text else to_json(masked)

    return _TOKEN.sub(mask_token, to_json(value)) if secrets.spellings else to_json(value)


def mask_frame(frame: pl.DataFrame, secrets: Secrets) -> pl.DataFrame:
    if not secrets.spellings:
        return frame
    columns: dict[str, pl.Series] = {}
    for column in frame:
        name = mask_text(column.name, secrets)
        while name in columns:
            name += "*"
        if column.dtype.is_numeric() or column.dtype in (pl.Categorical, pl.Enum):
            texts = column.cast(pl.String)
            masked = _mask_texts(texts, secrets)
            # A few digits within a longer number are chance.
            is_secret = (masked == MASK) if column.dtype.is_numeric() else (masked != texts)
            columns[name] = masked.zip_with(is_secret, texts) if is_secret.any() else column
            continue
        columns[name] = column.to_frame("it").select(_mask_expression(pl.col("it"), column.dtype, secrets)).to_series()
    return pl.DataFrame(columns)


def _mask_expression(value: pl.Expr, dtype: Any, secrets: Secrets) -> pl.Expr:
    if dtype in (pl.String, pl.Categorical, pl.Enum):
        return value.cast(pl.String).map_batches(partial(_mask_texts, secrets=secrets), pl.String, is_elementwise=True)
    if dtype == pl.Binary:
        return value.map_elements(lambda data: mask_bytes(data, secrets), pl.Binary)
    if isinstance(dtype, pl.List | pl.Array):
        return value.cast(pl.List(dtype.inner)).list.eval(_mask_expression(pl.element(), dtype.inner, secrets))
    if isinstance(dtype, pl.Struct) and dtype.fields:
        fields = (_mask_expression(value.struct[index], each.dtype, secrets) for index, each in enumerate(dtype.fields))
        names = (mask_text(each.name, secrets) for each in dtype.fields)
        return pl.when(value.is_not_null()).then(pl.struct(map(pl.Expr.alias, fields, names)))
    return value


def _mask_texts(texts: pl.Series, secrets: Secrets) -> pl.Series:
    signs = [*(each.lower() for each in secrets.spellings), *(secrets.fragments if secrets.in_sql else ())]
    found = texts.filter(texts.str.to_lowercase().str.contains_any(signs)).unique()
    return texts.replace(found, pl.Series([mask_text(each, secrets) for each in found], dtype=pl.String))


def _longest_first(secrets: Secrets) -> list[str]:
    return sorted(secrets.spellings, key=len, reverse=True)
