"""What computes plans. An engine is a module `engine` with `compute` and `first_to_fail`."""

import os
import shutil
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any


def engine_named(name: str) -> Any:
    return import_module(f"{__name__}.{name}.engine")


def to_install(name: str) -> str | None:
    """What this machine lacks for that engine, if anything."""
    return next((advice for is_there, advice in _NEEDS.get(name, ()) if not is_there()), None)


def _has_java() -> bool:
    home = os.environ.get("JAVA_HOME")
    return bool(shutil.which("java", path=os.path.join(home, "bin") if home else None))


_NEEDS: dict[str, list[tuple[Callable[[], bool], str]]] = {
    "spark": [
        (lambda: bool(find_spec("pyspark")), "the Spark engine needs PySpark: pip install 'path/to/pipecfg[spark]'"),
        (_has_java, "the Spark engine needs Java 17 or later: install a JDK, and put it on PATH or in JAVA_HOME"),
    ]
}
