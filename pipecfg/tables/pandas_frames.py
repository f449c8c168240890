"""Converts to and from pandas. A column gets the type that `pd.read_csv` or `pd.read_parquet` would give it.

Dates are `datetime64[s]` and timestamps `datetime64[us]`, which is how a date is known when it comes back. What pandas'
types cannot tell, such as that a `float64` column with gaps holds integers, is kept in the function's `Inputs`.

Columns are handled without their names, since a Series' methods take a name such as `^a$` for a pattern.
"""

from base64 import b64decode, b64encode
from collections.abc import Hashable
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, finalize

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

from pipecfg.column import written_of
from pipecfg.protocols import current_step
from pipecfg.spec.scalars import as_text
from pipecfg.tables.memory import return_freed_memory
from pipecfg.tables.plan import Plan
from pipecfg.tables.records import require_unique_names, series_from_values, without_categories, zone_name

MAX_EXACT = 2**53  # up to which a float holds every integer
_SECONDS_A_DAY, _NAT = 86_400, -(2**63)
MANY_ROWS = 2**17
_INLINE_BYTES = 12  # Polars keeps text up to this length within a column's index, where it cannot be shared
_TEXT_SOURCES: dict[int, pl.Series] = {}  # by the `id` of the Arrow array that pandas has of each, while it has it
_PANDAS_ONLY = pd.CategoricalDtype | pd.PeriodDtype | pd.IntervalDtype | pd.SparseDtype
_NO_INTEGERS = pl.Series(dtype=pl.Int64)


@dataclass
class Inputs:
    """What is known of the tables that a function was given."""

    rows: int | None = None  # their row positions are below this; None if it was given no table
    columns: dict[str, pl.Series] = field(default_factory=dict)  # without values, unless they have NaN among them

    def add(self, other: "Inputs") -> None:
        self.rows = max(self.rows or 0, other.rows or 0)
        self.columns |= other.columns

    def about(self, names: list[Any]) -> "Inputs":
        """Return the part that bears on a result with these columns."""
        found = {name: self.columns[name] for name in names if name in self.columns}
        days = {name: column for name, column in self.columns.items() if column.dtype in (pl.Date, pl.Datetime)}
        return Inputs(self.rows, days | {name: column for name, column in found.items() if _loses_its_type(column)})

    def suggests_dates(self, name: str) -> bool:
        """Return whether midnights under this name were made from dates, as by adding a `Timedelta`."""
        if name in self.columns and self.columns[name].dtype in (pl.Date, pl.Datetime):
            return self.columns[name].dtype == pl.Date
        dtypes = {column.dtype.base_type() for column in self.columns.values()}
        return pl.Date in dtypes and pl.Datetime not in dtypes

    def to_json(self) -> list[Any]:
        frames = (column.to_frame(name).write_ipc(None) for name, column in self.columns.items())
        return [self.rows, *(b64encode(frame.getvalue()).decode() for frame in frames)]

    @classmethod
    def from_json(cls, saved: list[Any]) -> "Inputs":
        columns = (pl.read_ipc(b64decode(text)).to_series() for text in saved[1:])
        return cls(saved[0], {column.name: column.alias("") for column in columns})


_INPUTS: WeakKeyDictionary[object, Inputs] = WeakKeyDictionary()


def _step_inputs() -> Inputs:
    """Return the current step's inputs so far."""
    step = current_step.get()
    return _INPUTS.setdefault(step, Inputs()) if step else Inputs()


def _loses_its_type(column: pl.Series) -> bool:
    if column.dtype.is_float():
        return not column.is_empty()
    return column.dtype not in (pl.String, pl.Enum, pl.Date, pl.Datetime, pl.Duration)


def to_pandas(plan: Plan) -> pd.DataFrame:
    """Convert a plan's computed rows. A large one then uses pandas' memory where it can, so that it is held once."""
    assert plan.materialized is not None
    known, converted, is_large = {}, {}, plan.materialized.height >= MANY_ROWS
    for place, name in enumerate(plan.materialized.columns):
        column = plan.materialized.to_series(place).alias("")
        has_nan = column.dtype.is_float() and column.is_nan().any()
        known[name] = column if has_nan else column.clear()
        written = written_of(plan.columns.get(name, column.dtype))
        if written and (categories := written.categories()) is not None:
            labels = dict.fromkeys([*categories, *column.drop_nulls().unique(maintain_order=True)])
            converted[name] = _column_to_pandas(column.cast(pl.Enum(list(labels)))).cat.as_unordered()
            continue
        if is_large and column.dtype == pl.String:
            converted[name], column = _shared_text(column)
        elif is_large and column.dtype in (pl.Int64, pl.Float64) and not column.has_nulls():
            converted[name], column = _shared_numbers(column)
        else:
            converted[name] = _column_to_pandas(column)
            continue
        plan.materialized = plan.materialized.clone().replace_column(place, column.alias(name))
        return_freed_memory()
    _step_inputs().add(Inputs(plan.materialized.height, known))
    return pd.DataFrame(converted, copy=False)


def _shared_text(column: pl.Series) -> tuple[Any, pl.Series]:
    pieces = (column.slice(start, MANY_ROWS) for start in range(0, len(column), MANY_ROWS))
    chunks = [piece.to_arrow(compat_level=pl.CompatLevel.oldest()) for piece in pieces]
    series: Any = pd.Series(pd.array(pa.chunked_array(chunks), dtype="str"), copy=False)
    text = series.array.__arrow_array__()
    if (column.str.len_bytes() > _INLINE_BYTES).any():
        column = _text_from_arrow(text)
    _TEXT_SOURCES[id(text)] = column
    finalize(text, _TEXT_SOURCES.pop, id(text))
    return series, column


def _shared_numbers(column: pl.Series) -> tuple[Any, pl.Series]:
    """The Polars column keeps the Series alive, so pandas copies the numbers before a frame changes them."""
    numbers = np.concatenate([chunk.to_numpy() for chunk in column.get_chunks()])
    series = pd.Series(numbers, copy=False)
    memory = pa.foreign_buffer(numbers.ctypes.data, numbers.nbytes, base=series)
    array = pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), [None, memory])
    return series, pl.Series("", array)


def _text_from_arrow(text: Any) -> pl.Series:
    if (unchanged := _TEXT_SOURCES.get(id(text))) is not None:
        return unchanged.clone()
    return pl.concat([pl.Series("", chunk) for chunk in text.chunks or [text]], rechunk=False)


def _column_to_pandas(column: pl.Series) -> Any:
    dtype = column.dtype
    if dtype.is_integer() and column.has_nulls():
        if not column.cast(pl.Int128).is_between(-MAX_EXACT, MAX_EXACT).all():
            return column.to_arrow().to_pandas(types_mapper=lambda _: pd.api.types.pandas_dtype(str(dtype))).copy()
        column = column.cast(pl.Float64)
    elif dtype == pl.Null:
        column = column.cast(pl.Float64)
    if column.dtype.is_integer() or column.dtype.is_float():
        return pd.Series(column.to_numpy(writable=True), copy=False)
    if dtype == pl.Boolean and column.has_nulls():
        return pd.Series([np.nan if value is None else value for value in column.to_list()], dtype=object)
    if dtype.is_nested() or dtype.is_decimal() or dtype == pl.Binary:  # pandas works best with Python's own objects
        return pd.Series(column.to_list(), dtype=object)
    if isinstance(dtype, pl.Enum):
        codes = column.to_physical().cast(pl.Int64).fill_null(-1).to_numpy(writable=True)
        return pd.Series(pd.Categorical.from_codes(codes, pd.Index(dtype.categories.to_list()), ordered=True))
    if dtype == pl.Date:
        seconds = column.to_physical().cast(pl.Int64) * _SECONDS_A_DAY
        return pd.Series(seconds.fill_null(_NAT).to_numpy(writable=True).view("datetime64[s]"), copy=False)
    values = column.to_arrow(compat_level=pl.CompatLevel.oldest())
    if dtype == pl.String:
        return pd.Series(pd.array(values, dtype="str"), copy=False)
    return values.to_pandas().copy()


def hand_on(frame: pd.DataFrame, inputs: Inputs) -> None:
    """Note that the current step gets a frame which a function has made from these inputs."""
    index = frame.index
    levels = [index.get_level_values(level) for level in range(index.nlevels) if _is_positions(index, level, inputs)]
    rows = max([len(frame), *(int(level.max()) + 1 for level in levels if len(level))])
    integers = {
        name: _NO_INTEGERS for name, dtype in frame.dtypes.items() if isinstance(name, str) and dtype.kind in "iu"
    }
    _step_inputs().add(Inputs(rows, integers | inputs.about([*index.names, *frame.columns]).columns))


def flattened(frame: pd.DataFrame, inputs: Inputs) -> pd.DataFrame:
    """Return the frame with one level of column names, and with its index as columns unless that only numbers rows."""
    if frame.columns.nlevels > 1:
        frame = frame.set_axis([_joined(name) for name in frame.columns], axis=1)
    index, frame = frame.index, frame.reset_index(drop=True).rename_axis(columns=None)
    place = 0
    for level, given in enumerate(index.names):
        if _is_positions(index, level, inputs):
            continue
        labels = index.get_level_values(level)
        name: Any = _joined(given) if given is not None else "index" if index.nlevels == 1 else f"level_{level}"
        if given is not None and list(frame.columns).count(name) == 1 and labels.equals(pd.Index(frame[name])):
            continue
        while str(name) in map(str, frame.columns):
            name = f"{name}_index"
        frame.insert(place, name, labels)
        place += 1
    return frame


def _joined(name: Hashable) -> Hashable:
    return "_".join(filter(None, map(str, name))) if isinstance(name, tuple) else name


def _is_positions(index: "pd.Index[Any]", level: int, inputs: Inputs) -> bool:
    """Return whether this level of the index is unnamed and could be row numbers."""
    if index.names[level] is not None:
        return False
    values = index.get_level_values(level)
    if not len(values):
        return values.dtype.kind in "iuO"
    if values.dtype.kind not in "iu" or values.hasnans or values.min() < 0:
        return False
    if inputs.rows is None:
        return True
    grew = index.nlevels == 1 and len(values) > inputs.rows  # by `melt` or `merge`, which number their rows anew
    return bool(values.max() < (len(values) * max(inputs.rows, 1) if grew else inputs.rows))


def for_store(frame: pd.DataFrame, inputs: Inputs) -> pd.DataFrame:
    """Return a copy of a flattened frame, in which the columns that are integers again and have no gap are `int64`."""
    frame = copy_with_cells(frame)
    for place, (name, dtype) in enumerate(frame.dtypes.items()):
        given = inputs.columns.get(name) if isinstance(name, str) else None
        if given is not None and given.dtype.is_integer() and dtype == np.float64:
            column = _restored(_column_from_pandas(str(name), frame.iloc[:, place]), given)
            frame.isetitem(place, column.to_numpy(writable=True))
    return frame


def from_pandas(frame: pd.DataFrame, inputs: Inputs) -> pl.DataFrame:
    """Convert a flattened frame."""
    names = require_unique_names(str(_joined(name)) for name in frame.columns)
    columns = {}
    for place, name in enumerate(names):
        column = _column_from_pandas(name, frame.iloc[:, place])
        column = _restored(column, inputs.columns[name]) if name in inputs.columns else column
        columns[name] = _as_dates(column) if inputs.suggests_dates(name) else column
    return without_categories(pl.DataFrame(columns))


def text_column(frame: pd.DataFrame, name: str) -> pl.Series | None:
    """Return the cells of the one column or index level of this name, if they are text."""
    if [*frame.index.names, *frame.columns].count(name) != 1:
        return None
    cells = frame[name] if name in frame.columns else frame.index.get_level_values(name).to_series()
    return _column_from_pandas(name, cells) if pd.api.types.is_string_dtype(cells.dropna()) and len(cells) else None


def _as_dates(column: pl.Series) -> pl.Series:
    if not isinstance(column.dtype, pl.Datetime) or column.dtype.time_zone:
        return column
    dates = column.cast(pl.Date)
    return dates if dates.cast(column.dtype).equals(column) else column


def _column_from_pandas(name: str, column: "pd.Series[Any]") -> pl.Series:
    if getattr(getattr(column.dtype, "pyarrow_dtype", None), "ordered", False):
        column = pa.array(column).to_pandas()  # which has pandas' own ordered categories
    dtype = column.dtype
    if isinstance(dtype, pd.CategoricalDtype) and dtype.ordered and not _sorts_itself(dtype.categories):
        labels = [
            str(label) if isinstance(label, pd.Interval | pd.Period) else as_text(label) for label in dtype.categories
        ]
        codes = pl.Series(column.cat.codes.to_numpy()).cast(pl.Int64).replace(-1, None)
        return pl.Series("", labels, pl.Enum(list(dict.fromkeys(labels)))).gather(codes)
    if dtype.kind == "c" or pd.api.types.is_object_dtype(dtype) or isinstance(dtype, _PANDAS_ONLY):
        values = column.astype(object)
        return series_from_values(name, values.where(values.notna(), None).tolist()).alias("")
    if str(dtype) == "datetime64[s]":
        array = pa.array(column)
        dates = array.cast(pa.date32())
        return pl.Series("", dates if dates.cast(array.type).equals(array) else array.cast(pa.timestamp("us")))
    if isinstance(column.array, pd.arrays.ArrowStringArray):
        return _text_from_arrow(column.array.__arrow_array__())
    array = pa.array(column)
    if getattr(array.type, "tz", None):
        array = array.cast(pa.timestamp("ns" if array.type.unit == "ns" else "us", zone_name(column.dt.tz)))
    return pl.Series("", array)


def _sorts_itself(categories: "pd.Index[Any]") -> bool:
    """Return whether these are numbers or dates in their natural order, which need no category to keep it."""
    return categories.dtype.kind in "iufbmM" and categories.is_monotonic_increasing


def _restored(column: pl.Series, given: pl.Series) -> pl.Series:
    """Return the column with the type that it went in with, if that changes no value."""
    dtype, wanted = column.dtype, given.dtype
    if wanted.is_float():  # pandas cannot tell NaN from null, so only an unchanged column keeps both
        return given if given.fill_nan(None).equals(column, check_dtypes=True) else column
    if column.null_count() == len(column) and (dtype == pl.Null or (wanted == pl.Null and dtype.is_float())):
        return pl.Series(dtype=wanted).clear(len(column))
    if wanted.is_integer() and dtype.is_float():
        is_whole = ((column == column.floor()) & (column.abs() <= MAX_EXACT)).all()
        column = column.cast(pl.Int64) if is_whole else column
    elif not (wanted.is_decimal() and dtype.is_decimal()):
        return column
    narrowed = column.cast(wanted, strict=False)
    return (
        narrowed if not column.dtype.is_float() and narrowed.cast(column.dtype, strict=False).equals(column) else column
    )


def copy_with_cells(frame: pd.DataFrame) -> pd.DataFrame:
    """Copy the frame and the lists and dicts in its cells. pandas itself copies a column when it is first changed."""
    frame = frame.copy(deep=False)
    for index, dtype in enumerate(frame.dtypes):
        if pd.api.types.is_object_dtype(dtype) and {list, dict, set} & set(map(type, frame.iloc[:, index])):
            frame.isetitem(index, pd.Series(deepcopy(frame.iloc[:, index].tolist()), dtype=object).to_numpy())
    return frame


def with_inputs(series: "pd.Series[Any]", inputs: Inputs) -> "pd.Series[Any]":
    """Return a copy that knows its function's inputs. It stays a Series until a table strategy takes it."""
    copy = series.copy(deep=False)
    vars(copy)["_inputs"] = inputs.about([*series.index.names, series.name])
    return copy


def inputs_of(value: "pd.DataFrame | pd.Series[Any]") -> Inputs:
    inputs: Inputs = vars(value).get("_inputs") or _step_inputs()
    return inputs


def series_to_frame(series: "pd.Series[Any]") -> pd.DataFrame:
    return series.to_frame("value" if series.name is None else series.name)
