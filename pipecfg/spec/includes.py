"""Finds the files that a config lists under `include`."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path

from pipecfg.errors import UsageError


def included_files(pattern: str, folder: Path) -> Iterator[Path]:
    """Yield the files, in name order and from the config's folder.

    They have to be YAML files within it, since a server loads a config before it knows whether to trust it.
    """
    parts = Path(pattern).parts
    if not parts or os.path.isabs(pattern) or any(part.startswith((".", "~")) for part in parts) or "\0" in pattern:
        raise UsageError(f"'{pattern}' cannot be included: it must be within the config's folder, and not hidden")
    names = [pattern] if (folder / pattern).is_file() else sorted(glob.glob(pattern, root_dir=folder, recursive=True))
    inside = [Path(name) for name in names if (folder / name).resolve().is_relative_to(folder.resolve())]
    files = [path for path in inside if path.suffix in (".yaml", ".yml") and (folder / path).is_file()]
    if not files:
        others = (str(Path(pattern).with_name(each.name)) for each in (folder / pattern).parent.glob("*.y*ml"))
        is_inside = (folder / pattern).parent.resolve().is_relative_to(folder.resolve())
        raise UsageError(
            f"no YAML file in the config's folder matches '{pattern}'", pattern, others if is_inside else ()
        )
    yield from files
