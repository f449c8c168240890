"""The options of `write` for files."""

from dataclasses import dataclass

from pipecfg.errors import Mistake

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
                raise Mistake(f"`{name}` does not apply to {format}, only to {', '.join(formats)}", name)
