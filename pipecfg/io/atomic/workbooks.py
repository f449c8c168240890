"""Writes several tables as the sheets of one workbook."""

from collections.abc import Callable, Mapping

from pipecfg.errors import DataError, UsageError
from pipecfg.io.atomic.merging import exists_error
from pipecfg.io.atomic.targets import LocalTarget
from pipecfg.io.formats.excel.sheet import Layout, Sheet, check_columns
from pipecfg.io.formats.excel.writer import check_target, save_sheets
from pipecfg.io.formats.registry import EXCEL, format_of
from pipecfg.io.loop_writes import LoopItem
from pipecfg.io.write_options import WriteOptions
from pipecfg.protocols import StrategyContext
from pipecfg.tables.columns import Columns
from pipecfg.tables.table import LazyTable


def write_sheets(
    context: StrategyContext,
    location: str,
    sheets: Mapping[str, tuple[LazyTable, Callable[[Columns], Layout]]],
    options: WriteOptions,
) -> None:
    if format_of(location, options.format) is not EXCEL:
        raise UsageError(f"`sheets` needs a workbook, such as an .xlsx file, not '{location}'", location)
    if "://" in location:
        raise UsageError("`sheets` writes a local file, not a URL", "sheets")
    for name in ("sheet", "separator", "partition_by", "formulas"):
        if getattr(options, name):
            raise UsageError(f"`{name}` does not go with `sheets`", name)
    if options.mode not in (None, "create", "replace"):
        raise UsageError("`sheets` writes a whole workbook, so `mode` is create or replace", options.mode)
    check_target(location, sheets)
    for table, _ in sheets.values():
        check_columns(table.columns)
    if context.checking:
        return
    for table, _ in sheets.values():
        table.schedule(None)
    context.pending.flush()
    frames = {name: table.collect() for name, (table, _) in sheets.items()}
    laid_out = [Sheet(name, frames[name], layout(frames[name].schema)) for name, (_, layout) in sheets.items()]
    place = LocalTarget(location, context.path(location))
    stage = place.stage(as_folder=False)
    try:
        save_sheets(laid_out, stage.path)
        LoopItem().claim((place.identity, None), location)
        with place.turn(stage):
            if options.mode == "create" and place.exists():
                raise exists_error(location)
            place.put_file(stage)
    except OSError as error:
        raise DataError(f"cannot write {location}: {error.strerror or error}") from error
    finally:
        stage.remove()
    context.wrote(location, sum(frame.height for frame in frames.values()))
