"""The options of `read` and `write`."""

import codecs
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import datetime
from typing import TYPE_CHECKING, Any

import polars as pl

from pipecfg.column import BOOLEAN, Columns, parse_type
from pipecfg.errors import UsageError
from pipecfg.expressions.functions import call
from pipecfg.expressions.tree import Expression, Literal
from pipecfg.tables.actions import engine_named
from pipecfg.tables.plan import Filter, InMemory

if TYPE_CHECKING:
    from pipecfg.formats.charts import Chart

DATE_ORDERS = ("day-first", "month-first")
SUFFIX_SEPARATORS = {"csv": ",", "tsv": "\t", "tab": "\t", "psv": "|"}
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";", "pipe": "|"}


def parse_separator(separator: str) -> str:
    """Return the text for a `separator` option, which may be a word such as `tab`."""
    mark = _SEPARATOR_NAMES.get(separator.lower(), separator)
    if not mark or {*mark} & {*'"\r\n'} or (len(mark) > 1 and (mark.isalnum() or not mark.strip(" "))):
        raise UsageError(
            f"`separator` is one character, marks such as ::, `tab` or `space`, not {separator!r}", separator
        )
    return mark


def check_encoding(name: str) -> None:
    try:
        codecs.getincrementaldecoder(name)
        "".encode(name)  # refuses codecs that are not for text, such as hex
    except LookupError:
        known = ("utf-8", "utf-16", "windows-1252", "latin-1", "shift_jis")
        raise UsageError(f"unknown encoding '{name}'", name, known) from None


@dataclass(frozen=True)
class ReadOptions:
    """The options that the user has set. The others are inferred from the files."""

    source: str | None = None  # the name of a column for each row's file or sheet
    format: str | None = None
    sheet: str | tuple[str, ...] | None = None  # names or globs
    range: str | None = None  # cells such as B3:F40, or the name of an Excel table
    records: str | None = None  # the dotted path to the rows
    widths: tuple[int, ...] | None = None
    separator: str | None = None
    multiline: bool | None = None  # whether a quoted cell may hold line breaks
    encoding: str | None = None
    skip: int | None = None  # lines above the header
    header: bool | tuple[str, ...] | None = None  # names are for a file that has none
    header_rows: int | None = None
    footer: int | None = None  # rows to leave out at the end
    odd_rows: str | None = None  # `keep` or `drop`, for unlike rows that may be data
    rename: tuple[tuple[str, str], ...] | bool | None = None  # False accepts columns that seem renamed
    types: tuple[tuple[str, str], ...] = ()
    codes: tuple[str, ...] = ()  # the text among `types` that no user has asked for, and that is still read by value
    conventions: tuple[tuple[str, str], ...] = ()  # each column's decimal mark or order of dates in earlier files
    loaded: tuple[tuple[str, int, int], ...] = ()  # CSV files that begin with old rows: their bytes, and lines so far
    nulls: tuple[str, ...] = ()
    decimal: str | None = None
    dates: str | None = None
    rejects: bool = False
    version: int | None = None
    storage: Mapping[str, Any] | None = field(default=None, repr=False, compare=False)

    def check(self) -> None:
        """Refuse values that suit no file."""
        if self.decimal not in (None, ".", ","):
            raise UsageError(f'`decimal` is "." or ",", not {self.decimal!r}', self.decimal)
        if self.dates is not None and self.dates not in DATE_ORDERS and "%" not in self.dates:
            message = f"`dates` is day-first, month-first or a format such as %d%m%Y, not '{self.dates}'"
            raise UsageError(message, self.dates, DATE_ORDERS)
        if self.skip is not None and self.skip < 0:
            raise UsageError("`skip` is a number of lines, 0 or more", "skip")
        if self.footer is not None and self.footer < 0:
            raise UsageError("`footer` is a number of rows, 0 or more", "footer")
        if self.header_rows is not None and (self.header_rows < 1 or self.header not in (None, True)):
            raise UsageError("`header_rows` is 1 or more, and is for a file that has a header", "header_rows")
        if isinstance(self.header, tuple) and not 0 < len(set(self.header)) == len(self.header):
            raise UsageError("`header` needs a different name for each column", "header")
        if self.widths is not None and (min(self.widths, default=0) < 1 or self.separator is not None):
            raise UsageError("`widths` has each column's number of characters, and takes no `separator`", "widths")
        if self.sheet == ():
            raise UsageError("`sheet` needs a name", "sheet")
        for _, name in self.types:
            parse_type(name)
        if self.encoding is not None:
            check_encoding(self.encoding)

    def check_format(self, title: str, accepted: tuple[str, ...]) -> None:
        """Refuse the options that a format does not accept."""
        taken = ("source", "format", "rejects", "storage", "codes", "conventions", "loaded", *accepted)
        self.refuse(title, *(option.name for option in fields(self) if option.name not in (*taken, "types")))
        if self.types and "types" not in taken:
            raise UsageError(f"`types` does not apply to {title}, which has its own; use a `cast` step", "types")

    def refuse(self, kind: str, *names: str) -> None:
        """Refuse those of the named options that are set, since they mean nothing for this kind of file."""
        for name in names:
            if getattr(self, name) not in (None, ()):
                raise UsageError(f"`{name}` does not apply to {kind}", name)


@dataclass(frozen=True)
class Condition:
    text: str
    names: Sequence[str]  # its columns, as it spells them
    bind: Callable[[Columns], Expression]

    def is_true(self, columns: Columns) -> Expression:
        """Return the condition as an expression that is false where it would be null."""
        return call("coalesce", self.bind(columns), Literal(BOOLEAN, False))

    def filter(self, rows: pl.DataFrame) -> pl.DataFrame:
        plan = Filter(InMemory(rows), self.bind(rows.schema))
        return engine_named("polars").compute([(plan, None)], None)[0].frame


@dataclass(frozen=True)
class Layout:
    """What the user asks of a sheet. Columns are named as the table spells them."""

    title: str = ""
    formats: Mapping[str, str] = field(default_factory=dict)
    totals: tuple[str, ...] = ()
    charts: "tuple[Chart, ...]" = ()
    subtotals: str | None = None  # the column that groups the rows
    highlight: Mapping[str, Expression] = field(default_factory=dict)


Mode = typing.Literal["create", "append", "replace", "upsert", "replace_partitions", "history"]


@dataclass(frozen=True)
class WriteOptions:
    format: str | None = None
    separator: str | None = None
    sheet: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    partition_by: tuple[str, ...] = ()
    mode: Mode | None = None  # None replaces, but deletes no partition
    key: tuple[str, ...] = ()
    formulas: typing.Literal["mark", "keep"] | None = None
    new_columns: typing.Literal["add", "fail"] | None = None
    missing_columns: typing.Literal["keep", "clear", "fail"] | None = None  # those that rows with a key lack
    delete_when: Condition | None = None  # with a key: the new rows that stand for a deletion
    delete_missing: bool = False  # with a key: the keys that the new rows lack are deleted
    at: str | None = None  # in a history: the column that dates a version
    started: datetime | None = field(default=None, repr=False, compare=False)  # the run's start, which does otherwise
    where: Condition | None = None  # in a replace: the old rows that go; `write` tests that the new ones meet it
    layout: Callable[[Columns], Layout] | None = None  # of a sheet, once its columns are certain
    storage: Mapping[str, Any] | None = field(default=None, repr=False, compare=False)
    marked: list[int] = field(default_factory=list, compare=False)  # the formulas marked in each batch so far
