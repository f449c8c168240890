"""What can go wrong. Callers catch `ConfigError` and `StepError`; strategies raise `Mistake` and `DataError`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Fault:
    """One problem in a config. `text` is the line as it was typed; a config that is no file has neither."""

    file: str
    line: int | None
    message: str
    text: str = ""

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        return f"{place}: {self.message}" + (f"\n    {self.text}" if self.text else "")


class PipelineError(Exception):
    """The base of every error that pipecfg raises."""


class ConfigError(PipelineError):
    """The config has faults, so nothing was run."""

    def __init__(self, faults: Iterable[Fault]) -> None:
        self.faults = sorted(dict.fromkeys(faults), key=lambda fault: fault.line or 0)
        super().__init__(self.faults)

    def __str__(self) -> str:
        return "\n".join(map(str, self.faults))


class StepError(PipelineError):
    """A step failed. `input`, `arguments` and `rows` (the bad ones, if any) are there for debugging."""

    input: Any = None
    arguments: Mapping[str, Any] = {}
    rows: Any = None

    def __init__(self, fault: Fault, job: str, step: str) -> None:
        super().__init__(fault, job, step)
        self.fault, self.job, self.step = fault, job, step
        self.file, self.line = fault.file, fault.line

    def __str__(self) -> str:
        return str(self.fault)


class Mistake(PipelineError):
    """A step asks for something that cannot work, whatever the rows are.

    `near` is the offending word as the user typed it, by which its line is found.
    With `among`, the closest of those names is suggested in its place.
    """

    def __init__(self, message: str, near: str | None = None, among: Iterable[str] = ()) -> None:
        self.near = near
        self.suggestion = closest(near, among) if near else None
        super().__init__(f"{message}. Did you mean '{self.suggestion}'?" if self.suggestion else message)


class TypeMistake(Mistake):
    """A mistake that another column type would cure, so guessed types are confirmed before it is believed."""


class DataError(PipelineError):
    """The data breaks a rule, or a file cannot be read or written. `rows` is a table of offending rows."""

    def __init__(self, message: str, rows: Any = None) -> None:
        super().__init__(message)
        self.rows = rows


def closest(word: str, names: Iterable[str]) -> str | None:
    """The name that was most likely meant.

    >>> closest("fliter", ["fill", "filter"]), closest("di", ["id", "day"]), closest("zebra", ["id"])
    ('filter', 'id', None)
    """
    from difflib import SequenceMatcher

    def likeness(name: str) -> float:
        typed, meant = word.casefold(), name.casefold()
        if sorted(typed) == sorted(meant):  # swapped letters, which difflib marks down hard in short names
            return 1 + SequenceMatcher(None, typed, meant).ratio()
        return SequenceMatcher(None, typed, meant).ratio()

    best = max((name for name in map(str, names) if name != word), key=likeness, default=None)
    return best if best is not None and likeness(best) >= 0.6 else None
