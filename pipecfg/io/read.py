"""Opens files of any format as a source of rows."""

from importlib import import_module
from pathlib import Path

from pipecfg.errors import UsageError
from pipecfg.io.discovery import MissingFile, find_files
from pipecfg.io.files import protect
from pipecfg.io.formats.suffixes import format_of
from pipecfg.io.locations import is_url, public_url
from pipecfg.io.read_options import ReadOptions
from pipecfg.tables.source_sink import Source

__all__ = ["MissingFile", "ReadOptions", "format_of", "is_url", "open_files", "protect"]


def open_files(location: str, folder: Path, options: ReadOptions) -> Source:
    """The rows of a file, folder, glob or URL. A relative path starts at `folder`."""
    options.check()
    files = find_files(location, folder, options.format)
    location = public_url(location)
    formats = sorted({format_of(file.name, options.format) for file in files})
    if len(formats) > 1:
        message = f"'{location}' holds {' and '.join(formats)} files; pick one kind with a glob such as *.{formats[0]}"
        raise UsageError(message, location)
    source: Source = import_module(f"pipecfg.io.formats.{formats[0]}").read(location, files, options)
    source.made_of = files, options
    if formats != ["parquet"]:
        source.size = sum(file.size for file in files)
    return source
