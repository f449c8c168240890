"""Merges text files that have a row on each line."""

import shutil
from collections.abc import Sequence
from pathlib import Path


def append_rows(parts: Sequence[Path], path: Path) -> None:
    """Move each part's rows to the end of `path`, which holds just the header that every part begins with."""
    header_size = path.stat().st_size
    with path.open("ab") as merged:
        for part in parts:
            with part.open("rb") as rows:
                rows.seek(header_size)
                shutil.copyfileobj(rows, merged, 8 << 20)
            part.unlink()
