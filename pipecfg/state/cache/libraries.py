"""The installed libraries. An entry names those that were loaded when it was made, since a library stands on others."""

import os
import re
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

Libraries = dict[str, list[Path]]  # by name; the folders of their metadata, whose names have their versions


def installed() -> Libraries:
    found: Libraries = {}
    for folder in dict.fromkeys(map(os.path.abspath, sys.path)):
        with suppress(OSError):
            for name in sorted(name for name in os.listdir(folder) if name.endswith((".dist-info", ".egg-info"))):
                found.setdefault(re.split(r"-|\.egg-info", name)[0], []).append(Path(folder, name))
    return found


def loaded(libraries: Libraries) -> list[str]:
    modules = set(sys.modules)
    return [name for name, places in libraries.items() if any(_is_among(place, modules) for place in places)]


def version_of(name: str, libraries: Libraries) -> str:
    return " ".join(place.name for place in libraries.get(name, ()))


def _is_among(metadata: Path, modules: set[str]) -> bool:
    """One that does not list its files may be."""
    try:
        return not _modules_of(metadata).isdisjoint(modules)
    except OSError:
        return True


@cache
def _modules_of(metadata: Path) -> set[str]:
    return set(re.findall(r"\n(\w+)", "\n" + (metadata / "RECORD").read_text("utf-8", "replace")))
