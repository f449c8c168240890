"""The options of `write` for files."""

from dataclasses import dataclass, replace

from pipecfg.errors import UsageError
from pipecfg.io.formats.suffixes import SEPARATORS, suffix_of
from pipecfg.io.read_options import separator_named

TEXT_FORMATS = ("csv", "json", "jsonl")
_APPLIES_TO = {"separator": ("csv",), "sheet": ("excel",), "partition_by": ("parquet", "csv", "jsonl")}


@dataclass(frozen=True)
class WriteOptions:
    format: str | None = None
    separator: str | None = None
    sheet: str | None = None
    partition_by: tuple[str, ...] = ()

    def check(self, format: str) -> None:
        """Refuse the options that mean nothing for this format."""
        for name, formats in _APPLIES_TO.items():
            if getattr(self, name) not in (None, ()) and format not in formats:
                raise UsageError(f"`{name}` does not apply to {format}, only to {', '.join(formats)}", name)

    def for_file(self, format: str, name: str) -> "WriteOptions":
        """Checked, and for CSV with the very character that separates."""
        self.check(format)
        if format != "csv":
            return self
        usual = SEPARATORS.get((self.format or suffix_of(name)).lower(), ",")
        separator = separator_named(usual if self.separator is None else self.separator)
        if not separator.isascii():
            raise UsageError(f"`separator` is an ASCII character when writing, not {separator!r}", separator)
        return replace(self, separator=separator)
