"""Makes the new content of an output that is one file."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import polars as pl

from pipecfg.errors import DataError
from pipecfg.io.archives import compress, unpack
from pipecfg.io.atomic import changes, old_files, proofs
from pipecfg.io.atomic.parts import scan_spools
from pipecfg.io.atomic.workers import StoredFile, Workspace
from pipecfg.io.files import DiskFile
from pipecfg.io.formats.base import Format
from pipecfg.io.write_options import WriteOptions
from pipecfg.tables.columns import Columns


class NewFile(NamedTuple):
    file: StoredFile
    proof: str
    marked: int  # formulas


@dataclass(frozen=True)
class SingleFile:
    """The tasks that write one file. Each is given the file's rows in another form."""

    label: str
    name: str  # without the suffix of its compression
    compression: str | None
    format: Format
    options: WriteOptions
    columns: Columns
    old: StoredFile  # which need not exist
    gives_proof: bool

    def from_plain(self, plain: Path, space: Workspace, old: Path | None = None, marked: int = 0) -> NewFile:
        """Compress and keep the finished file."""
        proof = proofs.file_proof(old, plain) if self.gives_proof else ""
        if self.compression:
            compress(plain, stored := space.new_path(), self.compression)
        return NewFile(space.keep(stored if self.compression else plain), proof, marked)

    def from_parts(self, parts: Sequence[StoredFile], space: Workspace) -> NewFile:
        """Join files of the same format."""
        assert self.format.merge
        plain, options = space.new_path(self.name), replace(self.options, marked=[])
        self.format.write_file(pl.LazyFrame(schema=dict(self.columns)), plain, options)
        if parts:
            self.format.merge(list(map(space.fetch, parts)), plain)
        return self.from_plain(plain, space, marked=sum(options.marked))

    def from_spools(self, spools: Sequence[StoredFile], space: Workspace) -> NewFile | None:
        """Write the rows, with the old ones that stay. Return None if that would change nothing."""
        plain, options = space.new_path(self.name), replace(self.options, marked=[])
        rows = scan_spools(space, spools) if spools else pl.LazyFrame(schema=dict(self.columns))
        rows, removal = changes.split_change(rows, options)
        adds_rows = changes.adds_rows(options)
        old = self.existing(space) if adds_rows else space.find(self.old)
        if not (old and adds_rows and old.stat().st_size):
            self.format.write_file(rows, plain, options, old)
        elif not self._merge(old, rows, removal, plain, options):
            return None
        return self.from_plain(plain, space, old, sum(options.marked))

    def shows(self, proof: str, space: Workspace) -> bool | None:
        return proofs.file_shows(proof, self.existing(space))

    def existing(self, space: Workspace) -> Path | None:
        """Return the file that is there, unpacked."""
        if (old := space.find(self.old)) is None or not old.stat().st_size:
            return old
        members = unpack(stored := DiskFile(self.label, old, keep_open=False))
        if len(members) != 1:
            raise DataError(f"cannot append to {self.label}, which holds {len(members)} files")
        if members[0] is stored:
            return old
        plain = space.new_path(self.name)
        with members[0].open() as source, plain.open("wb") as copy:
            shutil.copyfileobj(source, copy, 8 << 20)
        return plain

    def _merge(
        self, old: Path, rows: pl.LazyFrame, removal: changes.Removal | None, output: Path, options: WriteOptions
    ) -> bool:
        """Write the old rows that stay, and then the new ones. Return False if that would change nothing."""
        rest = output.with_name(f"{self.name}.rest")
        if self.format.append and (markers := changes.markers(self.columns, options)):
            names = old_files.text_columns(self.label, self.format, old, options, markers)
            rows = changes.without_markers(rows, names, options) if names else rows
        if removal and old_files.remove_rows(self.label, self.format, old, rest, options, removal).any():
            old = rest
        elif changes.is_empty(rows):
            return False
        if self.format.append:
            shutil.copyfile(old, output)
            if not changes.is_empty(rows):
                self.format.append(rows, output, options)
            return True
        kept = old_files.scan(old)
        if not changes.is_empty(rows):
            rows = changes.without_markers(rows, kept.collect_schema().names(), options)
            columns = changes.merged_columns(self.label, rows.collect_schema(), kept.collect_schema(), options)
            kept = pl.concat([changes.conform(kept, columns), changes.conform(rows, columns)])
        self.format.write_file(kept, output, options)
        return True
