"""What users are told about cells that cannot be typed."""

from collections.abc import Iterable, Sequence
from itertools import chain

import polars as pl

from pipecfg.io.inference.guess import TypeGuess
from pipecfg.io.inference.sheets import TextBatch, unnamed_column
from pipecfg.io.inference.spellings import Spelling, trim
from pipecfg.tables.columns import TEXT, type_name
from pipecfg.text import truncate

_DECIMAL_OPTIONS = '`decimal: "."` or `decimal: ","`'
_DATE_OPTIONS = "`dates: day-first` or `dates: month-first`"
_CONTRADICTS = "spells its values in ways that contradict each other"


def quote_value(value: str) -> str:
    return repr(truncate(value, 60))


def mismatch(name: str, dtype: pl.DataType, batch: TextBatch, row: int) -> str:
    value = quote_value(batch.cells[name][row])
    return f"{batch.locate(row)}: {value} in column '{name}' does not fit {type_name(dtype)}"


def place_of(name: str, cell: str, batches: Iterable[TextBatch]) -> str:
    """Say where a cell first stands in a column."""
    matches = (
        (batch, (unnamed_column(batch.cells, name).str.strip_chars() == cell.strip()).arg_true()) for batch in batches
    )
    return next(batch.locate(rows[0]) for batch, rows in matches if len(rows))


def ambiguous(name: str, guess: TypeGuess, batches: Iterable[TextBatch]) -> str:
    place = place_of(name, str(guess.ambiguous_value), batches)
    if guess.spelling.dtype.is_numeric():
        doubt = f"could have decimals or a thousands mark; set {_DECIMAL_OPTIONS}"
    else:
        doubt = f"could have the day or the month first; set {_DATE_OPTIONS}"
    return f"{place}: column '{name}' is ambiguous: '{guess.ambiguous_value}' {doubt}"


def mixed(label: str, name: str, guess: TypeGuess) -> str:
    options = _DECIMAL_OPTIONS if (guess.declared or guess.spelling.dtype).is_numeric() else _DATE_OPTIONS
    return f"{label}: column '{name}' {_CONTRADICTS}; set {options}"


def unclear_cast(name: str, guess: TypeGuess) -> str:
    """Say why the `cast` step finds no convention for a column, and how it is given one."""
    assert guess.declared
    if guess.declared.is_numeric():
        doubt, options, example = "decimals or a thousands mark", _DECIMAL_OPTIONS, 'decimal: ","'
    else:
        doubt, options, example = "the day or the month first", _DATE_OPTIONS, "dates: day-first"
    cause = f"is ambiguous: '{guess.ambiguous_value}' could have {doubt}" if guess.ambiguous_value else _CONTRADICTS
    target = f'{{type: "{type_name(guess.declared)}", {example}}}'
    return f"column '{name}' {cause}; set {options} beside its type, as in `{name}: {target}`"


def why_text(name: str, spellings: Sequence[Spelling], batches: Iterable[TextBatch]) -> str | None:
    """Describe the first value that keeps a column from the type that most of its first values have."""
    filled = (batch for batch in batches if trim(unnamed_column(batch.cells, name)).count())
    if (first := next(filled, None)) is None:
        return None
    values = trim(unnamed_column(first.cells, name)).drop_nulls().head(1000)
    counts = {spelling: spelling.parse(values).count() for spelling in spellings if spelling.dtype != TEXT}
    usual = max(counts, key=lambda spelling: counts[spelling])
    if counts[usual] * 2 < len(values):
        return None
    # Among numbers, a fraction further down is not what made the column text.
    wider = [each for each in counts if type(each) is type(usual) and counts[each] == counts[usual]]
    for batch in chain([first], filled):
        while (mismatches := usual.read(unnamed_column(batch.cells, name))[1]) is not None:
            row = mismatches.arg_true()[0]
            fitting = [each for each in wider if each.read(unnamed_column(batch.cells, name).slice(row, 1))[1] is None]
            if not fitting:
                return f"column '{name}' is text because of {quote_value(batch.cells[name][row])} ({batch.locate(row)})"
            usual, wider = fitting[0], fitting
    return None
