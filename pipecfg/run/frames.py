"""The part of a traceback that the user wrote."""

from pathlib import Path
from traceback import extract_tb, format_list


def users_frames(error: BaseException) -> str:
    import sysconfig

    libraries = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    ours = str(Path(__file__).parents[1] / "_")[:-1]
    frames = [frame for frame in extract_tb(error.__traceback__) if Path(frame.filename).is_absolute()]
    return "".join(format_list([each for each in frames if not each.filename.startswith((ours, *libraries))][-10:]))
