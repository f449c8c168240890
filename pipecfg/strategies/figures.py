"""Draws a chart on its own matplotlib figure, without pyplot and its global state."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import polars as pl

from pipecfg.errors import DataError
from pipecfg.spec.scalars import as_text
from pipecfg.tables.preview import counting

ChartKind = Literal["line", "bar", "scatter", "hist"]

MAX_SERIES, MAX_BARS, MAX_LABEL, MAX_TICKS = 20, 200, 40, 25
_NO_MATH: dict[str, Any] = {"parse_math": False}  # or matplotlib reads text between two $ as a formula


@dataclass(frozen=True)
class Chart:
    kind: ChartKind
    x: str
    y: tuple[str, ...]
    color: str | None
    title: str


def is_date_or_timestamp(dtype: pl.DataType) -> bool:
    return isinstance(dtype, pl.Date | pl.Datetime)


def draw(chart: Chart, rows: pl.DataFrame, mask: Callable[[str], str]) -> tuple[Any, str]:
    """Return the figure, and a warning about the rows that it could not show, or ""."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    def label(value: object) -> str:
        text = "(no value)" if value is None else " ".join(mask(as_text(value)).split())
        return text if len(text) <= MAX_LABEL else f"{text[: MAX_LABEL // 2]}…{text[-MAX_LABEL // 2 :]}"

    _check_readable(chart, rows)
    column, names = rows[chart.x], None
    if chart.kind == "bar" or not (
        column.dtype.is_numeric() or is_date_or_timestamp(column.dtype) or column.dtype == pl.Null
    ):
        names = [label(item) for item in column.unique(maintain_order=True)]
    points = _points(chart, rows, by_name=names is not None)
    series = _series(chart, rows, points)

    figure = Figure(figsize=(8, 4.8), layout="constrained")
    axes = figure.subplots()
    colors = colormaps["tab20"](range(MAX_SERIES)).tolist()
    axes.set_prop_cycle(color=colors[::2] + colors[1::2])
    parts = [part for _, part in series]
    horizontal = chart.kind == "bar" and len(names or ()) * max([6, *map(len, names or ())]) > 72
    if chart.kind == "bar":
        artists = _bars(axes, parts, len(names or ()), horizontal=horizontal)
    else:
        artists = {"line": _lines, "scatter": _scatter, "hist": _histogram}[chart.kind](axes, parts)

    category_axis, value_axis = (axes.yaxis, axes.xaxis) if horizontal else (axes.xaxis, axes.yaxis)
    category_axis.set_label_text(label(chart.x), **_NO_MATH)
    value_axis.set_label_text(", ".join(map(label, chart.y)) or "rows", **_NO_MATH)
    _number_ticks(value_axis, whole=all(rows[name].dtype.is_integer() for name in chart.y))
    if names is not None:
        _name_ticks(category_axis, names, show_all=chart.kind == "bar")
    elif is_date_or_timestamp(column.dtype):
        _date_ticks(category_axis, points["x"], whole_days=column.dtype == pl.Date)
    else:
        _number_ticks(category_axis, whole=column.dtype.is_integer(), grouped=False)  # it may hold years
    value_axis.grid(color="0.9")
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(mask(chart.title), loc="left", fontweight="bold", **_NO_MATH)
    if series and (chart.color or len(series) > 1):
        # Labels are set afterwards, since a legend skips those that start with _.
        legend = figure.legend(artists, ["-"] * len(artists), loc="outside right upper", frameon=False)
        legend.set_title(label(chart.color) if chart.color else "")
        legend.get_title().set(**_NO_MATH)
        for text, (name, _) in zip(legend.get_texts(), series, strict=True):
            text.set(text=label(name), **_NO_MATH)
    lost = points.height - points.drop_nulls().height
    omission = f"{lost:,} of {counting(points.height, 'row')} not drawn in full: a value is missing or infinite"
    if lost:
        figure.supxlabel(omission, x=0.99, ha="right", fontsize=8, color="0.4")
    return figure, omission if lost else ""


def _check_readable(chart: Chart, rows: pl.DataFrame) -> None:
    if chart.color and (count := rows[chart.color].n_unique()) > MAX_SERIES:
        raise DataError(f"'{chart.color}' has {count:,} values, but only {MAX_SERIES} colours can be told apart")
    if chart.kind in ("bar", "line"):
        keys = pl.DataFrame({"x": rows[chart.x], "color": rows[chart.color or chart.x]})
        keys = keys if chart.kind == "bar" else keys.drop_nulls("x")
        if (repeated := keys.filter(keys.is_duplicated())).height:
            raise DataError(
                f"'{chart.x}' is {as_text(repeated.item(0, 0))} in several rows, which would hide one another in a "
                f"{chart.kind} chart; `aggregate` them first, tell them apart by `color`, or use `kind: scatter`"
            )
    if chart.kind == "bar" and (count := rows[chart.x].n_unique()) > MAX_BARS:
        hint = "`sort` and `limit` first, or use another `kind`"
        raise DataError(f"'{chart.x}' has {count:,} values, but a bar chart holds {MAX_BARS}; {hint}")


def _points(chart: Chart, rows: pl.DataFrame, *, by_name: bool) -> pl.DataFrame:
    """Return the coordinates as floats in the columns x, 0, 1 and so on. A missing or infinite one is null."""
    from matplotlib.dates import date2num

    x = rows[chart.x]
    if by_name:
        positions = {value: position for position, value in enumerate(dict.fromkeys(map(repr, x)))}
        x = pl.Series([positions[repr(value)] for value in x])
    elif is_date_or_timestamp(x.dtype):
        clock = x.dt.replace_time_zone(None) if x.dtype == pl.Datetime else x
        x = pl.Series(date2num(clock.to_numpy()))  # type: ignore[no-untyped-call]
    columns = {"x": x} | {str(index): rows[name] for index, name in enumerate(chart.y)}
    return pl.DataFrame(columns).cast(pl.Float64).select(pl.when(pl.all().is_finite()).then(pl.all()))


def _series(chart: Chart, rows: pl.DataFrame, points: pl.DataFrame) -> list[tuple[object, pl.DataFrame]]:
    """Return each series' name, and its columns x and y."""
    if len(chart.y) > 1:
        return [(name, points.select("x", y=str(index))) for index, name in enumerate(chart.y)]
    points = points.select("x", y="0" if chart.y else "x")
    if not chart.color:
        return [(None, points)]
    groups = points.with_columns(color=rows[chart.color]).partition_by("color", as_dict=True, include_key=False)
    return [(name, part) for (name,), part in groups.items()]


def _lines(axes: Any, parts: list[pl.DataFrame]) -> list[Any]:
    artists = []
    for part in parts:
        x, y = part.drop_nulls("x").sort("x")
        alone = y.shift(1).is_null() & y.shift(-1).is_null()  # no line would reach these
        dotted = None if len(y) <= 60 else alone.to_list()
        artists += axes.plot(x.to_numpy(), y.to_numpy(), marker="o", markersize=4, markevery=dotted)
    return artists


def _scatter(axes: Any, parts: list[pl.DataFrame]) -> list[Any]:
    many = sum(map(len, parts)) > 2_000
    style = {"s": 6 if many else 28, "alpha": 0.4 if many else 0.7, "linewidths": 0, "rasterized": many}
    return [axes.scatter(part["x"].to_numpy(), part["y"].to_numpy(), **style) for part in parts]


def _bars(axes: Any, parts: list[pl.DataFrame], count: int, *, horizontal: bool) -> list[Any]:
    # Series stand side by side only if they share a place, so colour alone does not make the bars thin.
    lanes = len(parts) if sum(map(len, parts)) > count else 1
    width, bar = 0.8 / lanes, axes.barh if horizontal else axes.bar
    if horizontal:
        axes.figure.set_figheight(min(max(4.8, 1 + count * max(0.22, 0.1 * lanes)), 60))
        axes.set_ylim(count - 0.4, -0.6)
    return [
        bar(part["x"].to_numpy() + (index % lanes + 0.5) * width - 0.4, part["y"].to_numpy(), width)
        for index, part in enumerate(parts)
    ]


def _histogram(axes: Any, parts: list[pl.DataFrame]) -> list[Any]:
    if not parts:
        return []
    values = [part["x"].drop_nulls() for part in parts]
    combined = pl.concat(values).to_numpy()
    bins: Any = min(max(math.isqrt(len(combined)), 5), 50)
    if (
        len(combined) and (combined % 1 == 0).all() and abs(combined).max() < 2**50
    ):  # each bin gets as many whole numbers
        step = math.ceil((combined.max() - combined.min() + 1) / max(bins, 12))
        bins = [edge - 0.5 for edge in range(int(combined.min()), int(combined.max()) + step + 1, step)]
    axes.hist([value.to_numpy() for value in values], bins=bins, stacked=True, edgecolor="white", linewidth=0.5)
    return list(axes.containers)


def _number_ticks(axis: Any, *, whole: bool, grouped: bool = True) -> None:
    def text(value: float, _position: int) -> str:
        return format(round(value, 14) + 0, ",.12g" if grouped or abs(value) >= 10_000 else ".12g")

    axis.get_major_locator().set_params(integer=whole)
    axis.set_major_formatter(text)


def _name_ticks(axis: Any, names: list[str], *, show_all: bool) -> None:
    step = 1 if show_all else max(math.ceil(len(names) / MAX_TICKS), 1)
    crowded = not show_all and sum(len(name) + 2 for name in names[::step]) > 70
    slant = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
    axis.set_ticks(range(0, len(names), step), names[::step], **slant, **_NO_MATH)


def _date_ticks(axis: Any, days: pl.Series, *, whole_days: bool) -> None:
    from matplotlib import dates

    known = days.drop_nulls().to_numpy()
    if whole_days and len(known) and known.max() - known.min() < 7:  # or there would be ticks for hours
        axis.axes.set_xlim(known.min() - 0.6, known.max() + 0.6)
        locator: Any = dates.DayLocator()  # type: ignore[no-untyped-call]
    else:
        locator = dates.AutoDateLocator()  # type: ignore[no-untyped-call]
    axis.set_major_locator(locator)
    formatter = dates.ConciseDateFormatter(locator)  # type: ignore[no-untyped-call]
    formatter.formats[2] = formatter.zero_formats[2] = "%d %b"  # where the ticks are days
    formatter.offset_formats[2] = "%Y"
    axis.set_major_formatter(formatter)
