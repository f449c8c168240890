"""The Spark session: the program's own if it has one, else one that lasts until this process ends."""

import atexit
import re
import threading
import warnings
from contextlib import suppress

from pyspark import SparkContext
from pyspark.errors import PySparkRuntimeError
from pyspark.sql import SparkSession

from pipecfg.engines.spark import errors, start
from pipecfg.protocols import EngineSettings, current_step
from pipecfg.security.redaction import without_passwords

_USUAL_PARALLELISM = 8
_lock = threading.Lock()
_own_sessions: dict[SparkSession, EngineSettings] = {}  # and what it was started for


def spark() -> SparkSession:
    """Return the active Spark session, starting one if needed."""
    step = current_step.get()
    requested = step.pending.engine._replace(name="spark") if step else None
    warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas")  # rows cross as Arrow
    with _lock, errors.translate_errors():
        session = _active()
        if session and requested and _own_sessions.get(session, requested) != requested:
            stop()
            session = None
        if not session:
            engine = requested or EngineSettings("spark")
            session = start.new_session(engine, step.mask if step else without_passwords)
            _own_sessions[session] = engine
            atexit.register(stop)  # after PySpark's own, so that it is called first
        return session


def parallelism() -> int:
    """Return how many tasks the cluster can run at once. Only a plan tells that to a session of either kind."""
    with errors.translate_errors():
        plan = spark().sql("explain select * from range(1)").collect()[0][0]
    return int(found[1]) if (found := re.search(r"splits=(\d+)", plan)) else _USUAL_PARALLELISM


def stop() -> None:
    """End the session, if it is our own."""
    while _own_sessions:
        with suppress(Exception):  # the JVM or the server may be gone
            _own_sessions.popitem()[0].stop()


def _active() -> SparkSession | None:
    with suppress(PySparkRuntimeError):
        return SparkSession.active()
    return SparkSession(context) if (context := SparkContext._active_spark_context) else None
