"""`write`'s `split_by`: a file for each value, under a safe name, all or nothing."""

import glob
import io
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from zlib import crc32

import polars as pl
from toolz import groupby

from pipecfg.column import TEXT, find_column, saved_readings, type_name
from pipecfg.content import Content
from pipecfg.errors import ColumnTypeError, DataError, UnknownColumn, UsageError
from pipecfg.expressions import coercion
from pipecfg.expressions.tree import can_cast
from pipecfg.formats.charts import NO_VALUE
from pipecfg.formats.options import Layout, WriteOptions
from pipecfg.formats.registry import format_of
from pipecfg.protocols import StrategyContext, raise_if_late, waited_for
from pipecfg.spec.templates import FIELD
from pipecfg.storage.folder_changes import ManifestFolder
from pipecfg.storage.locations import Location, LoopItem
from pipecfg.strategies.arguments import Names, SheetSpec, about, listed
from pipecfg.strategies.content import save_all
from pipecfg.strategies.sheets import lay_out, sheet_specs
from pipecfg.tables.actions import Materialize, flush_with
from pipecfg.tables.combining import shared_type, widen
from pipecfg.tables.plan import Plan, Select
from pipecfg.tables.table import LazyTable, to_table
from pipecfg.text import counting
from pipecfg.write.change import effect_of, exists_error
from pipecfg.write.file_sink import FileSink
from pipecfg.write.single_file import check_sheets
from pipecfg.write.targets import RemoteTarget

MAX_FILES = 10_000
_MAX_NAME = 100  # bytes of one value
_UNSAFE = r'<>:"/\|?*[]{}%#~'  # in a file system, a glob or a URL
_DEVICE = re.compile(r"(?i)^(con|prn|aux|nul|com\d|lpt\d)(?= *(\.|$))")  # names that Windows keeps for itself

Values = tuple[str | None, ...]
Specs = Mapping[str, SheetSpec]  # a write without `sheets` has one, under ""


class SplitFile(NamedTuple):
    location: Location
    values: dict[str, str]  # by the name that stands for each in the path
    rows: dict[str, pl.DataFrame]  # of each sheet


def write_split(context: StrategyContext, path: Location, split_by: Names, specs: Specs, options: WriteOptions) -> None:
    """Make the content of every file, as a plain write would, and only then put them all in place."""
    is_folder = options.partition_by or path.text.endswith("/") or format_of(str(path), options.format).table_sink
    if is_folder or effect_of(options).keeps_rows:
        raise UsageError(
            "`split_by` writes whole files; for a folder that keeps its rows, use `partition_by`", "split_by"
        )
    laid_out = {name: lay_out(spec) for name, spec in specs.items()}
    if "" in specs:
        FileSink(path.text, path.folder, options)  # for its faults
    else:
        check_sheets(path.text, laid_out, options)
    keys = _keys(path, split_by, specs)
    if context.checking:
        return
    files = _split(path, specs, keys, {name: table for name, (table, _) in laid_out.items()})
    layouts = {name: layout(table.columns) for name, (table, layout) in laid_out.items()}
    if contents := {file.location: _content(file, layouts, options) for file in files}:
        raise_if_late()
        with waited_for(context):
            _put(path, contents, options)
    else:
        context.note(f"there are no rows, so no file is written for {path}")
    for file in files:
        context.wrote(str(file.location), sum(rows.height for rows in file.rows.values()))
    if path.is_local and (others := _other_files(path, contents)):
        shown = ", ".join(others[:5]) + (", …" if others[5:] else "")
        context.note(f"{path} also fits {counting(len(others), 'file')} that this step did not write: {shown}")


def _other_files(path: Location, written: Iterable[Location]) -> list[str]:
    """Return the files that could pass for this split's, such as an earlier run's for a value that is gone."""
    pattern = "*".join(map(glob.escape, FIELD.split(os.path.expanduser(path.local_text))[::2]))
    own = {location.path for location in written}
    return sorted(name for name in glob.glob(pattern, root_dir=path.folder) if path.folder / name not in own)


def ordinary_writes(input: Any, arguments: Mapping[str, Any]) -> list[tuple[Any, dict[str, Any]]]:
    """Return the input and the arguments of a plain `write` for each file of a split, without its layout."""
    others = {name: value for name, value in arguments.items() if name != "split_by"}
    path, split_by, sheets = arguments["path"], arguments["split_by"], arguments.get("sheets")
    specs: Specs = sheet_specs(sheets, {}) if sheets else {"": {"table": input}}
    tables = {name: spec["table"] for name, spec in specs.items()}
    files = _split(path, specs, _keys(path, split_by, specs), tables)
    readings = {name: saved_readings(table.columns) for name, table in tables.items()}
    writes = []
    for file in files:
        own = {name: to_table(rows, readings[name]) for name, rows in file.rows.items()}
        writes.append((own.get("", input), others | {"path": file.location} | ({"sheets": own} if sheets else {})))
    return writes


def _keys(path: Location, split_by: Names, specs: Specs) -> dict[str, LazyTable]:
    """Return for each sheet that is split a table of its rows' values, as text."""
    fields = dict.fromkeys(FIELD.findall(path.text), TEXT)
    names = list(dict.fromkeys(listed(split_by, fields)))
    if set(map(str.casefold, fields)) != set(map(str.casefold, names)):
        example = "-".join(f"{{{name}}}" for name in names)
        raise UsageError(
            f"the path takes just the columns of `split_by` in braces, as 'out/{example}.xlsx' does", "split_by"
        )
    tables = {sheet: spec["table"] for sheet, spec in specs.items() if not spec.get("shared")}
    if not tables:
        raise UsageError("every sheet is `shared`, so there is nothing to split", "split_by")

    def chosen(sheet: str, plan: Plan) -> Plan:
        try:
            found = [find_column(name, plan.columns) for name in names]
        except UnknownColumn as error:
            if sheet:
                error.reword(
                    f"sheet '{sheet}' cannot be split: {error}. With `shared: true`, every file gets all of it"
                )
            raise
        plan.require_keys(found)
        for name in (name for name in found if not can_cast(plan.columns[name], TEXT)):
            raise ColumnTypeError(
                f"a file cannot be named after '{name}', which is {type_name(plan.columns[name])}", name
            )
        return Select(plan, {name: plan.column(own) for name, own in zip(names, found, strict=True)})

    def as_text(plan: Plan, *plans: Plan) -> Plan:
        types = {
            name: shared_type(((name, other.columns[name]) for other in plans), "cast one of them") for name in names
        }
        return Select(plan, {name: coercion.cast(widen(plan.column(name), types[name]), TEXT) for name in names})

    with about("split_by"):
        values = {sheet: table.then(partial(chosen, sheet)) for sheet, table in tables.items()}
        return {sheet: table.then(as_text, *values.values()) for sheet, table in values.items()}


def _split(
    path: Location, specs: Specs, keys: Mapping[str, LazyTable], tables: Mapping[str, LazyTable]
) -> list[SplitFile]:
    """Return the files, in order of their values' first appearance."""
    # The keys pick rows by their numbers, so both must come from one computation of a table.
    flush_with(*map(Materialize, dict.fromkeys(spec["table"] for spec in specs.values())))
    places: dict[Values, dict[str, pl.Series]] = {}
    for sheet, table in keys.items():
        values = pl.DataFrame({str(number): column for number, column in enumerate(table.collect())})
        groups = values.with_row_index().group_by(values.columns, maintain_order=True).agg("index")
        for own, rows in zip(groups.drop("index").head(MAX_FILES + 1).iter_rows(), groups["index"], strict=False):
            places.setdefault(own, {})[sheet] = rows
    if len(places) > MAX_FILES:
        raise DataError(f"`split_by` would write over {MAX_FILES:,} files, which is the limit; use `partition_by`")
    names = [name.casefold() for name in next(iter(keys.values())).columns]
    safe = {name: safe_names(column) for name, column in zip(names, zip(*places, strict=True), strict=False)}
    frames, files = {sheet: table.collect() for sheet, table in tables.items()}, dict[str, SplitFile]()
    for own, found in places.items():
        by_name = dict(zip(names, own, strict=True))
        text = FIELD.sub(partial(_filled, {name: safe[name][value] for name, value in by_name.items()}), path.text)
        if _folded(text) in files:
            raise DataError(
                f"two sets of values would both be written to {replace(path, text=text)}; put a / between them"
            )
        rows = frames | {sheet: _with_own_labels(frames[sheet][found.get(sheet, slice(0))]) for sheet in keys}
        shown = {name: NO_VALUE if value is None else value for name, value in by_name.items()}
        files[_folded(text)] = SplitFile(replace(path, text=text).authorized(), shown, rows)
    return list(files.values())


def _with_own_labels(rows: pl.DataFrame) -> pl.DataFrame:
    """Drop the categories that only other files' rows have, since Parquet lists them all with a column's type."""
    return rows.with_columns(
        column.cast(TEXT).cast(pl.Enum(column.drop_nulls().unique().sort().cast(TEXT)))
        for column in rows
        if column.dtype == pl.Enum
    )


def _filled(values: Mapping[str, str], field: re.Match[str]) -> str:
    return values.get(field[1].casefold(), field[0])


def safe_names(values: Iterable[str | None]) -> dict[str | None, str]:
    """Return a name for each value, which is its own on any file system.

    Where several would share one, all but a value that is spelled just so get a code, which is the same in every run.

    >>> list(safe_names(["HR / People", "IT", "it", "../x", None]).values())
    ['HR - People', 'IT', 'it-b5feb1ad', '-x', '(no value)']
    """
    names = {value: _cleaned(value) for value in values}
    for alike in groupby(lambda value: _folded(names[value]), list(names)).values():
        spelled = sorted(value for value in alike if value == names[value])[:1]
        for value in (value for value in alike if len(alike) > 1 and value not in spelled):
            names[value] += f"-{crc32(ascii(value).encode()):08x}"
    return names


def _cleaned(value: str | None) -> str:
    plain = "".join("-" if letter in _UNSAFE or not letter.isprintable() else letter for letter in value or "")
    name = plain.lstrip("._ ").encode()[:_MAX_NAME].decode(errors="ignore").rstrip(". ")  # `read` skips _a and .a
    return _DEVICE.sub(r"\1-", name) or NO_VALUE


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKD", name.upper()).casefold()


def _content(file: SplitFile, layouts: Mapping[str, Layout], options: WriteOptions) -> bytes:
    raise_if_late()
    label = str(file.location)
    titled = {
        name: replace(own, title=FIELD.sub(partial(_filled, file.values), own.title)) for name, own in layouts.items()
    }
    try:
        if "" in titled:
            sink = FileSink(file.location.text, file.location.folder, replace(options, layout=lambda _: titled[""]))
            return sink.content(file.rows[""])
        from pipecfg.formats.excel.sheet import Sheet
        from pipecfg.formats.excel.writer import save_sheets

        if effect_of(options).must_be_new and file.location.path.exists():
            raise exists_error(label)
        save_sheets([Sheet(name, rows, titled[name]) for name, rows in file.rows.items()], workbook := io.BytesIO())
        return workbook.getvalue()
    except DataError as error:
        raise DataError(str(error) if label in str(error) else f"{label}: {error}") from None


def _put(path: Location, contents: Mapping[Location, bytes], options: WriteOptions) -> None:
    """Put the files into the folder above the path's first braces."""
    top = replace(path, text="".join(FIELD.split(path.text)[0].rpartition("/")[:2]))
    files = {location.text.removeprefix(top.text): data for location, data in contents.items()}
    if path.is_local:
        return save_all(str(top) or "./", top.path, [Content(name, data) for name, data in files.items()])
    for location in contents:
        LoopItem().claim((location.identity, None), str(location))
    target = RemoteTarget(top.text, options.storage)
    stage = target.stage(as_folder=True)
    try:
        staged = {name: stage.folder / str(number) for number, name in enumerate(files)}
        for name, file in staged.items():
            file.write_bytes(files[name])
        with target.lock(stage), target.store() as store:
            ManifestFolder(store, target.path).change(staged, ())
    finally:
        stage.remove()
