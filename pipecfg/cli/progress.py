"""What a command prints: a run's progress and logs on standard error, and its result on standard output."""

import io
import json
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from datetime import UTC, datetime
from threading import Lock, RLock, get_ident
from typing import Any, Self, TextIO

import click

from pipecfg.bind.pipeline import BoundJob
from pipecfg.bind.scope import Unknown
from pipecfg.bind.values import as_table, is_tabular
from pipecfg.context import PipelineContext
from pipecfg.errors import Outcome, PipelineError
from pipecfg.protocols import Table, current_step
from pipecfg.run.events import NOT_CACHED, Event, JobsEvent, summarize
from pipecfg.run.to_json import to_json
from pipecfg.spec.model import JobSpec
from pipecfg.text import counting, escape_unprintable, truncate

SHOWN_JOBS = 10  # of those that are running
_terminal = RLock()  # a line erases as many rows as the running jobs take, so their number must not change meanwhile


@contextmanager
def log_to_stderr(
    pc: PipelineContext, *, verbose: bool = False, names_jobs: Callable[[], bool] = bool
) -> Iterator[None]:
    """Send logs, and whatever a step prints, to standard error, with secrets masked.

    While `names_jobs` is true, a line from a step's own code is written whole, after the name of its job.
    """

    class MaskedStream:
        def __init__(self, stream: TextIO) -> None:
            self.stream, self.unfinished = stream, dict[tuple[int, str], str]()  # by thread and job

        def write(self, text: str) -> int:
            if not (names_jobs() and (step := current_step.get())):
                return self.stream.write(pc.secrets.mask(text))
            *lines, rest = pc.secrets.mask(self.unfinished.pop(key := (get_ident(), step.job), "") + text).split("\n")
            self.unfinished.update({key: rest} if rest else {})
            for line in lines:
                self.write_line(line, job=step.job)
            return len(text)

        def write_line(self, line: str, level: int = logging.INFO, **place: str) -> None:
            name = logging.getLevelName(level).lower()
            if write_record := getattr(self.stream, "write_record", None):  # under --log-format json
                write_record(name, line, **place)
                return
            job, kind = f"{place['job']}: " if "job" in place else "", f"{name}: " if level > logging.INFO else ""
            line = line.replace("\n", f"\n{job}") if names_jobs() else line
            with _terminal:
                self.stream.write(f"{job}{kind}{line}\n")

        def __getattr__(self, name: str) -> Any:
            return getattr(self.stream, name)

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            origin = record if hasattr(record, "job") or not names_jobs() else current_step.get()
            place = {name: getattr(origin, name) for name in ("job", "step") if hasattr(origin, name)}
            stream.write_line(pc.secrets.mask(self.format(record)), record.levelno, **place)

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
        for (_, job), rest in list(stream.unfinished.items()):
            stream.write_line(rest, job=job)


def _say(line: str, level: str = "info", **fields: object) -> None:
    """Write a line of progress in one piece, since other threads may write too."""
    stream = getattr(sys.stderr, "stream", sys.stderr)
    if write_record := getattr(stream, "write_record", None):
        write_record(level, line, **fields)
    else:
        with _terminal:
            stream.write(f"{line}\n")


class ProgressReporter:
    """Prints a line for each job that is known to have succeeded. On a terminal, it also shows the running steps."""

    reads_no_rows = True  # so a read may leave out what the next steps have no use for

    def __init__(self, mask: Callable[[str], str], *, verbose: bool) -> None:
        self.succeeded: list[str] = []
        self.jobs_ending_in_write: set[str] = set()
        self._mask, self._verbose = mask, verbose
        self._places: dict[str, int] = {}  # of the jobs, if they run side by side
        self._wrote: list[tuple[str, str]] = []  # each message with its job
        self._skipped: dict[str, object] = {}  # by job
        self._writes: dict[str, bool] = {}  # whether each job's latest step does
        self._running: dict[str, str] = {}  # the step of each job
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

    def is_side_by_side(self) -> bool:
        return bool(self._places)

    def _place(self, job: str) -> int:
        return self._places.get(job, len(self._places))

    @property
    def last_job(self) -> str:
        return max(reversed(self.succeeded), key=self._place, default="")

    @property
    def write_messages(self) -> list[str]:
        return [line for _, line in sorted(self._wrote, key=lambda entry: self._place(entry[0]))]

    @property
    def outcomes(self) -> dict[str, Outcome]:
        """Those of the jobs that have succeeded side by side."""
        return dict.fromkeys(filter(set(self.succeeded).__contains__, self._places), Outcome("succeeded"))

    def before_jobs(self, event: JobsEvent) -> None:
        self._places = {name: place for place, name in enumerate(event.jobs)}

    def before_step(self, event: Event) -> None:
        self.jobs_ending_in_write.discard(event.job)
        self._writes[event.job] = bool(event.strategy and event.strategy.writes and event.strategy.traits.passes_on)
        self._show(event.job, event.step)
        if self._verbose:
            description = f": {event.spec.options['description']}" if "description" in event.spec.options else ""
            self._print(f"{event.job}: {event.step} (line {event.spec.line}){description}")
            self._print_detail(event, f"in:  {summarize(event.raw_input)}")

    def after_step(self, event: Event) -> None:
        if self._verbose:
            self._print_detail(event, f"out: {summarize(event.raw)}")
        if self._writes.get(event.job) and self._skipped.get(event.job) is not event.spec:
            self.jobs_ending_in_write.add(event.job)

    def on_skip(self, event: Event) -> None:
        self._skipped[event.job] = event.spec
        if self._verbose:
            self._print(f"{event.job}: {event.step} is skipped")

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
            self._print(line)

    def after_write(self, event: Event) -> None:
        rows = "" if event.rows is None else f" ({counting(event.rows, 'row')})"
        self._wrote.append((event.job, f"wrote {event.target}{rows}"))

    def after_job(self, event: Event) -> None:
        self.succeeded.append(event.job)
        rows = event.raw.known_rows if isinstance(event.raw, Table) else event.rows
        line = f"ok  {event.job}" + ("" if rows is None else f" ({counting(rows, 'row')})")
        self._print(line, job=event.job, status="succeeded", rows=rows)
        self._show(event.job, None)

    def after_failed_job(self, event: Event) -> None:
        if event.error:
            reason = escape_unprintable(truncate(event.error.reason.partition("\n")[0], 100))
            self._print(f"failed  {event.job}: {reason}", "warning", job=event.job)
        self._show(event.job, None)

    def _show(self, job: str, step: str | None) -> None:
        """Have the terminal show that a job is at this step, or has ended."""
        if not self._spinner or not (step or self._places):
            return
        from rich.text import Text

        with _terminal:
            self._running.pop(job, None) if self._places else self._running.clear()
            self._running.update({job: step} if step else {})
            jobs = sorted(self._running, key=self._place)
            lines = [f"{name}: {self._running[name]}" for name in jobs[:SHOWN_JOBS]]
            lines += [f"and {len(jobs) - SHOWN_JOBS:,} more"] if len(jobs) > SHOWN_JOBS else []
            self._spinner.update(Text("\n  ".join(lines)))
            if self._places:
                self._spinner.console.print(end="")  # which draws it now

    def _print(self, line: str, level: str = "info", **fields: object) -> None:
        _say(self._mask(line), level, **fields)

    def _print_detail(self, event: Event, line: str) -> None:
        self._print(f"{event.job}:   {line}" if self._places else f"  {line}")


class JsonLog(io.TextIOBase):
    """Takes the place of standard error. Each line of plain text becomes a record of its own."""

    encoding = "utf-8"

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._unfinished, self._lock = stream, "", Lock()

    def write(self, text: str) -> int:
        with self._lock:
            *lines, self._unfinished = (self._unfinished + text).split("\n")
        for line in filter(None, lines):
            self.write_record("info", line)
        return len(text)

    def write_record(self, level: str, message: str, **fields: object) -> None:
        record = {"time": datetime.now(UTC).isoformat(timespec="milliseconds"), "level": level, "message": message}
        self._stream.write(f"{json.dumps(record | fields)}\n")
        self._stream.flush()

    def close(self) -> None:
        self.write("\n")


PREVIEW_ROWS = 20


def preview(result: object) -> str:
    """Return a table's first rows, or any other result as text."""
    if isinstance(result, Table) or (is_tabular(result) and len(result)):  # type: ignore[arg-type]
        try:
            return as_table(result).preview(PREVIEW_ROWS)
        except PipelineError:
            if isinstance(result, Table):
                raise
    return result if isinstance(result, str) else to_json(result)


def print_result(result: object, format: str) -> None:
    """Write the whole result to standard output, as JSON or CSV."""
    if format == "json":
        sys.stdout.buffer.write(f"{to_json(result)}\n".encode())
    elif is_tabular(result) or isinstance(result, dict):
        from pipecfg.formats.csv.writer import sink
        from pipecfg.formats.options import WriteOptions

        buffer = io.BytesIO()  # click ends quietly on a closed pipe, if it is Python that meets it
        rows = as_table([result] if isinstance(result, dict) else result).to("polars")
        sink(rows.lazy(), buffer, WriteOptions()).collect()
        sys.stdout.buffer.write(buffer.getbuffer())
    else:
        raise PipelineError("the result is not a table, so it cannot be printed as CSV; use --format json")


def format_columns(jobs: Iterable[BoundJob]) -> str:
    return "\n".join(f"{job.name}\n{_format_job_columns(job.output)}" for job in jobs)


def _format_job_columns(output: Any) -> str:
    if isinstance(output, Unknown) or (isinstance(output, Table) and output.open):
        return "  (known once it runs)"
    if not isinstance(output, Table):
        return "  (not a table)" if not is_tabular(output) else _format_job_columns(as_table(output))
    types = output.type_names()
    width = max(map(len, types), default=0)
    return (
        "\n".join(
            f"  {name:{width}}  {kind if output.types_known else '(type known once it runs)'}"
            for name, kind in types.items()
        )
        or "  (no columns)"
    )
