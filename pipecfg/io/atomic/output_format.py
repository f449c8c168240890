"""Chooses the format of a file or a folder that is to be written, and refuses the options that it cannot have."""

from pipecfg.errors import UsageError
from pipecfg.io.formats.base import Format
from pipecfg.io.formats.registry import DEFAULT_FOLDER_FORMAT, PARQUET, STANDARD_FORMATS, format_by_suffix, format_of
from pipecfg.io.write_options import WriteOptions


def output_format(label: str, name: str, compression: str | None, is_folder: bool, options: WriteOptions) -> Format:
    if options.format:
        format = format_of(label, options.format)
    else:
        by_suffix = format_by_suffix(name)
        format = by_suffix or (DEFAULT_FOLDER_FORMAT if is_folder else format_of(label))
    if not (format.sink or format.save or format.write):
        raise UsageError(f"the format '{format.name}' can only be read, not written", label)
    _check_options(format, options)
    if compression and (is_folder or not format.compression):
        what = "a partitioned folder" if is_folder else format.name
        raise UsageError(f"{what} cannot be written as {compression}; leave that suffix out", label)
    if is_folder and not format.partitions:
        others = ", ".join(sorted(each.name for each in STANDARD_FORMATS if each.partitions))
        raise UsageError(f"a folder is written as {others}, not as {format.name}; name a file", label)
    _check_mode(format, options, is_folder)
    return format


def _check_options(format: Format, options: WriteOptions) -> None:
    """Refuse the options that mean nothing for this format."""

    def takes(format: Format, option: str) -> bool:
        return format.partitions if option == "partition_by" else option in format.write_options

    for name in ("separator", "sheet", "partition_by", "formulas"):
        if getattr(options, name) not in (None, ()) and not takes(format, name):
            others = ", ".join(each.name for each in STANDARD_FORMATS if takes(each, name))
            raise UsageError(f"`{name}` does not apply to {format.name}, only to {others}", name)


def _check_mode(format: Format, options: WriteOptions, is_folder: bool) -> None:
    """Refuse a mode that this kind of target cannot have."""
    title = format.title or format.name
    if options.mode == "replace_partitions" and not options.partition_by:
        raise UsageError("`mode: replace_partitions` needs `partition_by`", options.mode)
    if options.mode == "append" and not (is_folder or format.append):
        message = f"`mode: append` takes a CSV file, a JSON Lines file or a folder (a path that ends in /), not {title}"
        raise UsageError(message, options.mode)
    if (options.key or options.where) and not (format is PARQUET or format.drop_rows):
        what, near = ("`where`", "where") if options.where else ("`mode: upsert`", "upsert")
        raise UsageError(f"{what} takes Parquet, CSV, JSON Lines, Delta Lake or a database, not {format.name}", near)
