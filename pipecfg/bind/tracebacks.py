"""Tells the user's code from pipecfg's and from libraries."""

import os
from functools import cache
from pathlib import Path
from traceback import extract_tb, format_list


def is_user_file(file: str) -> bool:
    return not file.startswith(("<frozen", *_library_folders()))


@cache
def _library_folders() -> tuple[str, ...]:
    import sysconfig

    folders = [Path(__file__).parents[1], *map(sysconfig.get_path, ("stdlib", "purelib", "platlib"))]
    return tuple(f"{folder}{os.sep}" for folder in folders)


def user_frames(error: BaseException) -> str:
    frames = [frame for frame in extract_tb(error.__traceback__) if Path(frame.filename).is_absolute()]
    return "".join(format_list([each for each in frames if is_user_file(each.filename)][-10:]))
