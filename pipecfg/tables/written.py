"""What a column's type remembers of how its file wrote the values.

The memory rides on the type's instance. So it follows a column that is renamed, filtered or joined, and a column
that is computed has none. The type is equal to the plain one, and engines see no difference.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import polars as pl

from pipecfg.errors import UsageError
from pipecfg.tables.columns import EMPTY, common_type


@dataclass(frozen=True)
class Reading:
    """How a column of text is read by its value."""

    dtype: pl.DataType
    convention: str  # the decimal mark, the order of day and month, or a format
    unit: str = ""  # a currency, or %
    odd_cell: str | None = None  # describes the first cell that cannot be read so
    doubt: str | None = None  # why the cells have no single reading


class Written(ABC):
    """The cells of a column, which are looked at only when a step needs to know."""

    @abstractmethod
    def reading(self) -> Reading | None:
        """Return how the text is read by value, if most of it spells numbers or dates."""

    @abstractmethod
    def spellings(self) -> pl.DataFrame:
        """Return each different `cell` of a guessed float column, with its `value`."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Stay behind when a type is sent to another process, where no plan is built."""
        return type(None), ()


def remembering(dtype: pl.DataType, written: Written) -> pl.DataType:
    marked = type(dtype)()
    vars(marked)["written"] = written
    return marked


@dataclass(frozen=True)
class _Stacked(Written):
    """Columns of several tables, one below the other."""

    parts: Sequence[Written]

    def reading(self) -> Reading | None:
        readings = [reading for part in self.parts if (reading := part.reading())]
        if len(readings) < len(self.parts):
            return None
        if flawed := next((each for each in readings if each.odd_cell or each.doubt), None):
            return flawed
        dtype: pl.DataType | None = EMPTY
        for each in readings:
            dtype = None if dtype is None else common_type(dtype, each.dtype)
        units = {each.unit for each in readings if each.unit}
        if dtype is None or len(units) > 1 or len({each.convention for each in readings}) > 1:
            doubt = "the stacked tables spell a column in different ways or units; cast it in each of them first"
            return replace(readings[0], doubt=doubt)
        return replace(readings[0], dtype=dtype, unit=min(units, default=""))

    def spellings(self) -> pl.DataFrame:
        return pl.concat(part.spellings() for part in self.parts)


@dataclass(frozen=True)
class Categories(Written):
    """Text that its files hold as unordered categories. Only pandas gets it as such."""

    by_file: Sequence[Callable[[], list[str]]]

    def labels(self) -> list[str]:
        return list(dict.fromkeys(label for labels in self.by_file for label in labels()))

    def reading(self) -> None:
        return None

    def spellings(self) -> pl.DataFrame:
        return pl.DataFrame()


def stacked_type(dtypes: Sequence[pl.DataType]) -> pl.DataType:
    """Return the type of equal columns one below the other. Text is read by value only if all of it would be."""
    parts = [written for dtype in dtypes if (written := written_of(dtype))]
    if not parts:
        return dtypes[0]
    plain = type(dtypes[0])()
    return plain if plain == pl.String and len(parts) < len(dtypes) else remembering(plain, _Stacked(parts))


def written_of(dtype: pl.DataType) -> Written | None:
    return getattr(dtype, "written", None)


def reading_of(dtype: pl.DataType) -> Reading | None:
    written = written_of(dtype)
    return written.reading() if written and dtype == pl.String else None


def require_one_spelling(name: str, *dtypes: pl.DataType) -> None:
    """Refuse a key in which guessing floats has made one value of two cells, such as 2.4 and 2.40."""
    if found := list(_float_spellings(dtypes)):
        cells = pl.concat(found).unique(maintain_order=True)
        repeated = cells.filter(pl.col("value").is_duplicated())
        if repeated.height:
            one, other, *_ = repeated.filter(pl.col("value") == repeated["value"][0])["cell"]
            raise UsageError(
                f"the key '{name}' holds both {one} and {other}, which are one number but two codes; "
                "say which is meant with `types` in `read`: text or float",
                name,
            )


def respelt_cell(dtype: pl.DataType) -> str | None:
    """Return a cell of a guessed float column that would not come back as it was if the float became text."""
    for cells in _float_spellings([dtype]):
        for cell in cells.filter(pl.col("value").cast(pl.String) != pl.col("cell"))["cell"]:
            return str(cell)
    return None


def _float_spellings(dtypes: Iterable[pl.DataType]) -> Iterable[pl.DataFrame]:
    return (written.spellings() for dtype in dtypes if dtype.is_float() and (written := written_of(dtype)))
