"""The marks that a target keeps of what it has had. To a target, a mark is only a text under an id."""

from collections.abc import Sequence
from typing import Protocol

from pipecfg.formats.options import WriteOptions
from pipecfg.formats.registry import DELTA, format_of, is_table_folder
from pipecfg.protocols import FilledTable, MarkMove
from pipecfg.storage.locations import Location
from pipecfg.write.change import effect_of
from pipecfg.write.file_marks import FileMarks, FolderMarks
from pipecfg.write.targets import LocalTarget, RemoteTarget, target_at


class MarkKeeper(Protocol):
    """A target that keeps its own marks. One that is to move with rows goes to its sink, as `Sink.moves`."""

    def read(self) -> dict[str, str]:
        """Return the marks by id. A target that is not there has none; one that cannot be asked is an error."""

    def move(self, moves: Sequence[MarkMove]) -> None:
        """Move marks without writing any row, all or nothing. A target that is not there gets none."""


def mark_keeper(
    target: Location, options: WriteOptions, filled: tuple[FilledTable, ...] = (), *, may_recover: bool = True
) -> MarkKeeper | None:
    """Return what keeps a target's marks, or None if it keeps no earlier rows. `execute`'s target has no table.

    With `may_recover`, reading a folder's marks finishes a write to it that was cut off.
    """
    keeps_rows = effect_of(options).keeps_rows
    if target.kind == "database":
        from pipecfg.databases.commit_tokens import Destination

        has_marks = keeps_rows or target.table is None
        return Destination(target.text, target.folder, target.table, filled) if has_marks else None
    if not keeps_rows:
        return None
    place = target_at(target.text, target.folder, options.storage)
    if isinstance(place, LocalTarget) and not place.is_shared:  # a device
        return None
    format = format_of(str(target), options.format) if options.format else None
    if format is DELTA or is_table_folder(target, DELTA, place if isinstance(place, RemoteTarget) else None):
        from pipecfg.formats.parquet.delta import Place
        from pipecfg.write.delta_marks import DeltaMarks

        return DeltaMarks(Place(target, options.storage))
    if format and format.table_sink:
        return None
    is_folder = options.partition_by or target.text.endswith("/")
    return FolderMarks(place, may_recover=may_recover) if is_folder else FileMarks(place)
