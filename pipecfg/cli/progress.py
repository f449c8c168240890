"""Report a run's progress and logs on standard error."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, Self, TextIO

import click

from pipecfg.context import PipelineContext
from pipecfg.protocols import Table
from pipecfg.run.events import NOT_CACHED, Event
from pipecfg.run.summary import summarize
from pipecfg.spec.model import JobSpec
from pipecfg.text import counting


@contextmanager
def log_to_stderr(pc: PipelineContext, *, verbose: bool = False) -> Iterator[None]:
    """Send logs, and whatever a step prints, to standard error, with secrets masked."""

    class MaskedStream:
        def __init__(self, stream: TextIO) -> None:
            self._stream = stream

        def write(self, text: str) -> int:
            return self._stream.write(pc.secrets.mask(text))

        def __getattr__(self, name: str) -> Any:
            return getattr(self._stream, name)

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if write_record := getattr(sys.stderr, "write_record", None):  # under --log-format json
                place = {name: getattr(record, name) for name in ("job", "step") if hasattr(record, name)}
                write_record(record.levelname.lower(), pc.secrets.mask(self.format(record)), **place)
                return
            level = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
            job = f"{record.job}: " if hasattr(record, "job") else ""
            print(f"{job}{level}{self.format(record)}", file=sys.stderr)

    stream: Any = MaskedStream(sys.stderr)
    logger, handler = logging.getLogger("pipecfg"), Handler()
    level = logger.level
    logger.setLevel(logging.DEBUG if verbose else logging.INFO)
    logging.root.addHandler(handler)
    try:
        with redirect_stdout(stream), redirect_stderr(stream):
            yield
    finally:
        logging.root.removeHandler(handler)
        logger.setLevel(level)


class ProgressReporter:
    """Prints a line for each job that is known to have succeeded. On a terminal, it also shows the running step."""

    reads_no_rows = True  # so a read may leave out what the next steps have no use for

    def __init__(self, *, verbose: bool) -> None:
        self.last_job = ""
        self.write_messages: list[str] = []
        self.jobs_ending_in_write: set[str] = set()
        self._verbose = verbose
        self._skipped: object = None
        self._writes = False  # the latest step
        self._spinner: Any = None
        self._printed: set[str] = set()

    def __enter__(self) -> Self:
        if sys.stderr.isatty():
            from rich.console import Console

            self._spinner = Console(stderr=True, markup=False, highlight=False).status("checking")
            self._spinner.start()
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        if self._spinner:
            self._spinner.stop()
        if kind:
            for line in self.write_messages:
                click.echo(line, err=True)

    def before_step(self, event: Event) -> None:
        self.jobs_ending_in_write.discard(event.job)
        self._writes = bool(event.strategy and event.strategy.writes and event.strategy.traits.passes_on)
        if self._spinner:
            from rich.text import Text

            self._spinner.update(Text(f"{event.job}: {event.step}"))
        if self._verbose:
            description = f": {event.spec.options['description']}" if "description" in event.spec.options else ""
            print(f"{event.job}: {event.step} (line {event.spec.line}){description}", file=sys.stderr)
            print(f"  in:  {summarize(event.raw_input)}", file=sys.stderr)

    def after_step(self, event: Event) -> None:
        if self._verbose:
            print(f"  out: {summarize(event.raw)}", file=sys.stderr)
        if self._writes and self._skipped is not event.spec:
            self.jobs_ending_in_write.add(event.job)

    def on_skip(self, event: Event) -> None:
        self._skipped = event.spec
        if self._verbose:
            print(f"{event.job}: {event.step} is skipped", file=sys.stderr)

    def on_cache(self, event: Event) -> None:
        subject = event.job if isinstance(event.spec, JobSpec) else f"{event.job}: {event.step}"
        if event.hit:
            line = f"{subject} is reused from the cache"
        elif event.reason.startswith(NOT_CACHED):
            line = f"{subject} is {event.reason}"
        else:
            line = f"{subject} runs: {event.reason}" if self._verbose else ""
        if line and (self._verbose or line not in self._printed):
            self._printed.add(line)
            print(line, file=sys.stderr)

    def after_write(self, event: Event) -> None:
        rows = "" if event.rows is None else f" ({counting(event.rows, 'row')})"
        self.write_messages.append(f"wrote {event.target}{rows}")

    def after_job(self, event: Event) -> None:
        self.last_job = event.job
        rows = event.raw.known_rows if isinstance(event.raw, Table) else event.rows
        line = f"ok  {event.job}" + ("" if rows is None else f" ({counting(rows, 'row')})")
        if write_record := getattr(sys.stderr, "write_record", None):
            write_record("info", line, job=event.job, status="succeeded", rows=rows)
        else:
            print(line, file=sys.stderr)
