"""Format the values that both the text and the HTML report show."""

from datetime import datetime
from typing import Any

from pipecfg.text import counting

HistoryRecord = dict[str, Any]  # a run, or one of its jobs, steps or files


def format_duration(seconds: float | None) -> str:
    """Format seconds in a unit that suits them.

    >>> [format_duration(each) for each in (0.0002, 0.0123, 2.5, 119.8)]
    ['<1 ms', '12 ms', '2.5 s', '2 min 0 s']
    """
    if seconds is None:
        return ""
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms" if seconds >= 0.001 else "<1 ms"
    return f"{seconds:.1f} s" if seconds < 60 else "{} min {} s".format(*divmod(round(seconds), 60))


def format_time(iso: str) -> str:
    return f"{datetime.fromisoformat(iso).astimezone():%Y-%m-%d %H:%M:%S %Z}"


def format_count(count: int | None, noun: str = "row") -> str:
    return "" if count is None else counting(count, noun)


def step_time(step: HistoryRecord) -> str:
    return "in a plan" if step["in_plan"] else format_duration(step["seconds"])


def step_notes(step: HistoryRecord) -> list[str]:
    """Return short notes on a step's calls, retries, rejected rows and use of the cache."""
    cache = step["cache"]
    notes = [
        step["calls"] > 1 and format_count(step["calls"], "call"),
        step["calls"] > 1 and step["skips"] and f"{step['skips']:,} skipped",
        step["attempts"] > 1 and format_count(step["attempts"], "attempt"),
        step["rejected"] is not None and f"{step['rejected']:,} rejected",
        step.get("note"),
        cache and cache["hit"] and step["status"] != "cached" and "its plan came from the cache",
        cache and not cache["hit"] and cache["reason"] and f"not from the cache: {cache['reason']}",
    ]
    return [each for each in notes if each]


def caveats(run: HistoryRecord) -> list[str]:
    """Return sentences on what the run's record leaves out."""
    notes = [f"Not kept: {count:,} more {kind}." for kind, count in run["left_out"].items()]
    if run["partial"]:
        notes.append("This is the progress last saved. Values, files and errors are saved only when a run ends.")
    return notes
