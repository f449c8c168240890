"""The Spark session: the program's own if it has one, else one that lasts until this process ends."""

import atexit
import logging
import os
import re
import signal
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress

from pyspark import SparkConf, SparkContext
from pyspark.errors import PySparkRuntimeError
from pyspark.java_gateway import launch_gateway
from pyspark.logger import PySparkLogger
from pyspark.sql import SparkSession

from pipecfg.engines.spark import errors
from pipecfg.errors import DataError
from pipecfg.protocols import EngineSettings, current_step
from pipecfg.security.redaction import without_passwords

_DEFAULT_SETTINGS = {
    "spark.app.name": "pipecfg",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.log.level": "OFF",
    "spark.sql.session.timeZone": "UTC",
    "spark.python.sql.dataFrameDebugging.enabled": "false",
    "spark.sql.execution.arrow.maxRecordsPerBatch": "65536",
    "spark.sql.execution.arrow.localRelationThreshold": "1m",  # a smaller table is worked on by the driver alone
    "spark.executorEnv.POLARS_MAX_THREADS": "1",  # Spark already runs a worker for each core
}
_LAUNCH_SETTING = re.compile(
    r"spark\.(master|files|archives|log\.level|(jars|submit)(\..+)?|driver\.(memory|cores|host|bindAddress|extra.+))"
)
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
            _stop()
            session = None
        session = session or _start(requested or EngineSettings("spark"))
        session.sparkContext.environment[errors.MARK_VARIABLE] = errors.MARK
        return session


def parallelism() -> int:
    """Return how many tasks the cluster can run at once. Only a plan tells that to a session of either kind."""
    with errors.translate_errors():
        plan = spark().sql("explain select * from range(1)").collect()[0][0]
    return int(found[1]) if (found := re.search(r"splits=(\d+)", plan)) else _USUAL_PARALLELISM


def _active() -> SparkSession | None:
    with suppress(PySparkRuntimeError):
        return SparkSession.active()
    return SparkSession(context) if (context := SparkContext._active_spark_context) else None


def _start(engine: EngineSettings) -> SparkSession:
    settings = _settings(engine)
    for name in ("SQLQueryContextLogger", "DataFrameQueryContextLogger"):
        PySparkLogger.getLogger(name).disabled = True
    logging.getLogger("py4j").setLevel(logging.CRITICAL)
    gateway = SparkContext._gateway or _launch(settings)
    on_interrupt = signal.getsignal(signal.SIGINT)
    SparkContext._ensure_initialized(gateway=gateway)
    context = SparkContext(conf=SparkConf().setAll(list(settings.items())))
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, on_interrupt)  # PySpark puts in its own
    if str(context.master).startswith("local") and "PYSPARK_PYTHON" not in os.environ:
        context.pythonExec = sys.executable
    session = SparkSession(context)
    _own_sessions[session] = engine
    return session


def _settings(engine: EngineSettings) -> dict[str, str]:
    configured = {
        name: str(value).lower() if isinstance(value, bool) else str(value) for name, value in engine.settings
    }
    configured |= {"spark.master": engine.master} if engine.master else {}
    if "PYSPARK_GATEWAY_PORT" in os.environ:  # spark-submit has said where to run
        return _DEFAULT_SETTINGS | configured
    if not configured.setdefault("spark.master", "local[*]").startswith("local"):
        return _DEFAULT_SETTINGS | configured
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 0
    local = {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.memory": f"{max(memory // 4 >> 20, 2048)}m",
        "spark.sql.shuffle.partitions": str(2 * (os.cpu_count() or 1)),
    }
    return _DEFAULT_SETTINGS | local | configured


def launch_settings(settings: dict[str, str], mask: Callable[[str], str]) -> list[tuple[str, str]]:
    """Return the settings that the JVM must start with. They show in the process list, so the rest are set later."""
    public = [(name, value) for name, value in settings.items() if _LAUNCH_SETTING.fullmatch(name)]
    for name, value in public:
        if mask(value) != value:
            raise DataError(f"{name} would show in the list of processes, so it cannot hold a secret or a password")
    return public


def _launch(settings: dict[str, str]) -> object:
    """Start the JVM with its output discarded."""
    public = launch_settings(settings, step.mask if (step := current_step.get()) else without_passwords)
    if settings.get("spark.master", "").startswith("local"):
        os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    try:
        gateway = launch_gateway(SparkConf().setAll(public), silent)  # type: ignore[no-untyped-call]
    except PySparkRuntimeError:
        raise DataError("Spark did not start; it needs Java 17 or later, and a valid 'master' and settings") from None
    atexit.register(_stop)  # the JVM exits by itself when this process closes its input
    return gateway


def _stop() -> None:
    while _own_sessions:
        with suppress(Exception):  # the JVM may be gone
            _own_sessions.popitem()[0].stop()
