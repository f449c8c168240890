"""The folder that holds history and the cache."""

import os
from contextlib import suppress
from pathlib import Path


def home_of(folder: Path) -> Path:
    """For the configs in this folder. Absolute, since a step may change the working directory."""
    return Path(os.environ.get("PIPECFG_HOME") or folder / ".pipecfg").expanduser().absolute()


def made(home: Path) -> Path:
    """Create it, private to its owner and unseen by git. A folder that is in use for other things is left as it is."""
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not any(home.iterdir()):
        with suppress(FileExistsError), (home / ".gitignore").open("x") as ignored:
            ignored.write("*\n")
    return home
