"""The options of `write` for files."""

from dataclasses import dataclass

from pipecfg.errors import UsageError
from pipecfg.io.formats.base import Format
from pipecfg.io.formats.registry import STANDARD_FORMATS


@dataclass(frozen=True)
class WriteOptions:
    format: str | None = None
    separator: str | None = None
    sheet: str | None = None
    partition_by: tuple[str, ...] = ()

    def check_format(self, format: Format) -> None:
        """Refuse the options that mean nothing for this format."""
        for name in ("separator", "sheet", "partition_by"):
            if getattr(self, name) not in (None, ()) and not _takes(format, name):
                others = ", ".join(each.name for each in STANDARD_FORMATS if _takes(each, name))
                raise UsageError(f"`{name}` does not apply to {format.name}, only to {others}", name)


def _takes(format: Format, option: str) -> bool:
    return format.partitions if option == "partition_by" else option in format.write_options
