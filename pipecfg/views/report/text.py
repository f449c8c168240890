"""Render runs as text for a terminal."""

from collections.abc import Iterator, Sequence

from pipecfg.text import aligned
from pipecfg.views.labels import one_line
from pipecfg.views.report.formatting import (
    HistoryRecord,
    caveats,
    format_count,
    format_duration,
    format_time,
    step_notes,
    step_time,
)


def render_run_list(runs: list[HistoryRecord]) -> str:
    rows = [
        [
            str(run["id"]),
            run["file"],
            run["status"],
            format_time(run["started"]),
            format_duration(run["seconds"]),
            run["error"],
        ]
        for run in runs
    ]
    return "\n".join(_table([["id", "config", "status", "started", "time", "error"], *rows]))


def render_run(run: HistoryRecord) -> str:
    took = f" after {format_duration(run['seconds'])}" if run["seconds"] is not None else ""
    head = [f"run {run['id']} of {run['file']}: {run['status']}{took}", f"started {format_time(run['started'])}"]
    head += [f"{key}: {run[key]}" for key in ("trigger", "input") if run[key]]
    head += [f"set: {key}={value}" for key, value in run["overrides"].items()]
    steps = [
        [
            s["job"],
            s["step"],
            str(s["line"] or ""),
            s["status"],
            step_time(s),
            format_count(s["rows"]),
            ", ".join(step_notes(s)),
        ]
        for s in run["steps"]
    ]
    table = _table([["job", "step", "line", "status", "time", "rows", "notes"], *steps]) if steps else []
    if plans := run["plans"]:
        table += [f"{format_count(len(plans), 'plan')} took {format_duration(sum(each['seconds'] for each in plans))}"]
    files = _table([[file["verb"], file["target"], format_count(file["rows"])] for file in run["files"]])
    errors = [line for error in run["errors"] for line in _error_lines(error, run)] or [*filter(None, [run["error"]])]
    return "\n\n".join("\n".join(part) for part in (head, table, files, errors, caveats(run)) if part)


def _error_lines(error: HistoryRecord, run: HistoryRecord) -> Iterator[str]:
    headline, *details = f"{error['message']}\n{error['frames']}".rstrip().split("\n")
    line, lines = error["line"], run["config"].split("\n")
    yield f"{run['file']}{f':{line}' if line else ''}: {headline}{' (tried again)' if error['retried'] else ''}"
    if line and line <= len(lines):
        yield f"    {line} | {lines[line - 1].strip()[:200]}"
    yield from (f"    {each}" for each in details)


def _table(rows: Sequence[Sequence[str | None]]) -> list[str]:
    return aligned([[one_line(cell or "") for cell in row] for row in rows])
