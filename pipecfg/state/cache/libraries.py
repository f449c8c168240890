"""The installed libraries. An entry lists all that were loaded when it was made, since one depends on others."""

import os
import re
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

Libraries = dict[str, list[Path]]  # by name; the folders of their metadata, whose names have their versions


def installed_libraries() -> Libraries:
    libraries: Libraries = {}
    for folder in dict.fromkeys(map(os.path.abspath, sys.path)):
        with suppress(OSError):
            for name in sorted(name for name in os.listdir(folder) if name.endswith((".dist-info", ".egg-info"))):
                libraries.setdefault(re.split(r"-|\.egg-info", name)[0], []).append(Path(folder, name))
    return libraries


def loaded_libraries(libraries: Libraries) -> list[str]:
    """Return the names of the libraries of which a module has been imported."""
    modules = set(sys.modules)
    return [
        name for name, folders in libraries.items() if any(_provides_any(metadata, modules) for metadata in folders)
    ]


def version_of(name: str, libraries: Libraries) -> str:
    return " ".join(metadata.name for metadata in libraries.get(name, ()))


def _provides_any(metadata: Path, modules: set[str]) -> bool:
    """Return whether a library provides one of the modules. One that does not list its files may."""
    try:
        return not _modules_of(metadata).isdisjoint(modules)
    except OSError:
        return True


@cache
def _modules_of(metadata: Path) -> set[str]:
    return set(re.findall(r"\n(\w+)", "\n" + (metadata / "RECORD").read_text("utf-8", "replace")))
