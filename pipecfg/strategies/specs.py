"""The words of a chart and of a sheet. They are apart from their code, which most pipelines never import."""

from typing import Literal, Required, TypedDict

from pipecfg.strategies.arguments import Names
from pipecfg.tables.table import LazyTable

ChartKind = Literal["line", "bar", "scatter", "hist"]


class ChartSpec(TypedDict, total=False):
    kind: ChartKind | None
    x: str | None
    y: Names | None
    color: str | None
    title: str
    stacked: bool
    horizontal: bool | None
    x_label: str | None
    y_label: str | None
    x_format: str | None
    y_format: str | None


Charts = ChartSpec | list[ChartSpec]


class SheetSpec(TypedDict, total=False):
    table: Required[LazyTable]
    title: str
    formats: dict[str, str]
    totals: Names
    chart: Charts
