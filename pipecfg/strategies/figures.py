"""Draws a chart on its own matplotlib figure, without pyplot and its global state."""

import math
from collections.abc import Callable
from datetime import date
from typing import Any

import polars as pl

from pipecfg.io.charts import COLORS, NO_VALUE, Chart, bin_edges, check_readable, in_order, is_date_or_timestamp
from pipecfg.io.formats.excel.display import show_date, show_number
from pipecfg.spec.scalars import as_text
from pipecfg.text import counting

MAX_LABEL, MAX_TICKS = 40, 25
_NO_MATH: dict[str, Any] = {"parse_math": False}  # or matplotlib reads text between two $ as a formula


def draw(chart: Chart, rows: pl.DataFrame, mask: Callable[[str], str]) -> tuple[Any, str]:
    """Return the figure, and a warning about the rows that it could not show, or ""."""
    from matplotlib.figure import Figure

    def label(value: object) -> str:
        text = NO_VALUE if value is None else " ".join(mask(as_text(value)).split())
        return text if len(text) <= MAX_LABEL else f"{text[: MAX_LABEL // 2]}…{text[-MAX_LABEL // 2 :]}"

    check_readable(chart, rows)
    rows = in_order(rows, chart.x)
    column, names = rows[chart.x].alias(""), None
    if chart.kind == "bar" or not (
        column.dtype.is_numeric() or is_date_or_timestamp(column.dtype) or column.dtype == pl.Null
    ):
        names = [label(_formatted(item, chart.x_format)) for item in column.unique(maintain_order=True)]
    points = _points(chart, rows, by_name=names is not None)
    series = _series(chart, rows, points)

    figure = Figure(figsize=(8, 4.8), layout="constrained")
    axes = figure.subplots()
    axes.set_prop_cycle(color=COLORS)
    parts = [part for _, part in series]
    horizontal = chart.is_horizontal(names or [])
    if chart.kind == "bar":
        artists = _bars(axes, parts, len(names or ()), horizontal=horizontal, stacked=chart.stacked)
    else:
        artists = {"line": _lines, "scatter": _scatter, "hist": _histogram}[chart.kind](axes, parts)

    category_axis, value_axis = (axes.yaxis, axes.xaxis) if horizontal else (axes.xaxis, axes.yaxis)
    for axis, caption in zip((category_axis, value_axis), chart.axis_labels, strict=True):
        axis.set_label_text(mask(caption), wrap=True, **_NO_MATH)
    _number_ticks(value_axis, chart.y_format, whole=all(rows[name].dtype.is_integer() for name in chart.y))
    if names is not None:
        _name_ticks(category_axis, names, show_all=chart.kind == "bar")
    elif is_date_or_timestamp(column.dtype):
        _date_ticks(category_axis, points["x"], chart.x_format, whole_days=column.dtype == pl.Date)
    else:
        _number_ticks(
            category_axis, chart.x_format, whole=column.dtype.is_integer(), grouped=False
        )  # it may hold years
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


def _formatted(value: Any, code: str | None) -> object:
    if code is None or value is None or isinstance(value, str):
        return value
    return show_date(value, code) if isinstance(value, date) else show_number(float(value), code)


def _points(chart: Chart, rows: pl.DataFrame, *, by_name: bool) -> pl.DataFrame:
    """Return the coordinates as floats in the columns x, 0, 1 and so on. A missing or infinite one is null."""
    from matplotlib.dates import date2num

    x = rows[chart.x].alias("")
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
    groups = in_order(points.with_columns(color=rows[chart.color]), "color").partition_by(
        "color", as_dict=True, include_key=False
    )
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


def _bars(axes: Any, parts: list[pl.DataFrame], count: int, *, horizontal: bool, stacked: bool) -> list[Any]:
    import numpy as np

    # Series stand side by side only if they share a place, so colour alone does not make the bars thin.
    lanes = len(parts) if sum(map(len, parts)) > count and not stacked else 1
    width, bar = 0.8 / lanes, axes.barh if horizontal else axes.bar
    if horizontal:
        axes.figure.set_figheight(min(max(4.8, 1 + count * max(0.22, 0.1 * lanes)), 60))
        axes.set_ylim(count - 0.4, -0.6)
    artists, ends = [], np.zeros((2, count))  # of the stacks above and below zero
    for index, part in enumerate(parts):
        places, values = part["x"].to_numpy().astype(int), part["y"].to_numpy()
        sides = (values < 0).astype(int)
        artists.append(bar(places + (index % lanes + 0.5) * width - 0.4, values, width, ends[sides, places]))
        if stacked:
            ends[sides, places] += np.nan_to_num(values)
    axes.use_sticky_edges = not ends[1].any()  # or the foot of a bar could end the axis
    return artists


def _histogram(axes: Any, parts: list[pl.DataFrame]) -> list[Any]:
    if not parts:
        return []
    values = [part["x"].drop_nulls() for part in parts]
    combined = pl.concat(values).to_numpy()
    bins = bin_edges(combined)
    axes.hist([value.to_numpy() for value in values], bins=bins, stacked=True, edgecolor="white", linewidth=0.5)
    return list(axes.containers)


def _number_ticks(axis: Any, code: str | None, *, whole: bool, grouped: bool = True) -> None:
    def text(value: float, _position: int) -> str:
        if code:
            return show_number(round(value, 14), code).replace("$", r"\$")
        return format(round(value, 14) + 0, ",.12g" if grouped or abs(value) >= 10_000 else ".12g")

    axis.get_major_locator().set_params(integer=whole)
    axis.set_major_formatter(text)


def _name_ticks(axis: Any, names: list[str], *, show_all: bool) -> None:
    step = 1 if show_all else max(math.ceil(len(names) / MAX_TICKS), 1)
    crowded = not show_all and sum(len(name) + 2 for name in names[::step]) > 70
    slant = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
    axis.set_ticks(range(0, len(names), step), names[::step], **slant, **_NO_MATH)


def _date_ticks(axis: Any, days: pl.Series, code: str | None, *, whole_days: bool) -> None:
    from matplotlib import dates

    known = days.drop_nulls().to_numpy()
    if whole_days and len(known) and known.max() - known.min() < 7:  # or there would be ticks for hours
        axis.axes.set_xlim(known.min() - 0.6, known.max() + 0.6)
        locator: Any = dates.DayLocator()  # type: ignore[no-untyped-call]
    else:
        locator = dates.AutoDateLocator()  # type: ignore[no-untyped-call]
    axis.set_major_locator(locator)
    if code:
        axis.set_major_formatter(lambda day, _: show_date(dates.num2date(day), code).replace("$", r"\$"))  # type: ignore[no-untyped-call]
        axis.set_tick_params(labelrotation=30 * (len(code) > 6))
        return
    formatter = dates.ConciseDateFormatter(locator)  # type: ignore[no-untyped-call]
    formatter.formats[2] = formatter.zero_formats[2] = "%d %b"  # where the ticks are days
    formatter.offset_formats[2] = "%Y"
    axis.set_major_formatter(formatter)
