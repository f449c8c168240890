"""What can go wrong. Callers catch `ConfigError` and `StepError`; strategies raise `UsageError` and `DataError`."""

import re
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
    refused: bool = False  # by the server's confinement

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        headline, *details = self.message.split("\n")
        quoted = [f"{self.line} | {self.text}"] if self.text else []
        return "\n    ".join([f"{place}: {headline}", *quoted, *details])


class PipelineError(Exception):
    """The base of every error that pipecfg raises."""


class ConfigError(PipelineError):
    """The config has faults, so nothing was run."""

    only_lacks = False  # nothing is wrong but that files or variables are missing

    def __init__(self, faults: Iterable[Fault]) -> None:
        self.faults = sorted(dict.fromkeys(faults), key=lambda fault: fault.line or 0)
        super().__init__(self.faults)

    def __str__(self) -> str:
        return "\n".join(map(str, self.faults))

    @property
    def refused(self) -> bool:
        return any(fault.refused for fault in self.faults)


class StepError(PipelineError):
    """A step failed. `input`, `arguments` and `rows` (the bad ones, if any) are there for debugging."""

    def __init__(self, fault: Fault, job: str, step: str) -> None:
        super().__init__(fault, job, step)
        self.fault, self.job, self.step = fault, job, step
        self.file, self.line = fault.file, fault.line
        self.reason = ""  # the message without its place
        self.spec: Any = None  # the step, as the config has it
        self.frames = ""  # of the user's own code, as in a traceback
        self.number = 0  # of the step, in the order of the run
        self.details: Mapping[str, Any] = {}  # read on demand, since a table may yet have to be computed

    def __str__(self) -> str:
        return str(self.fault)

    @property
    def refused(self) -> bool:
        return self.fault.refused

    @property
    def headline(self) -> str:
        return str(self).partition("\n")[0]

    @property
    def input(self) -> Any:
        return self.details.get("input")

    @property
    def arguments(self) -> Any:
        return self.details.get("arguments", {})

    @property
    def rows(self) -> Any:
        return self.details.get("rows")


class UsageError(PipelineError):
    """A step asks for something that cannot work, whatever the rows are.

    `near` is the offending word as the user typed it, by which its line is found.
    With `among`, the closest of those names is suggested in its place.
    """

    def __init__(self, message: str, near: str | None = None, among: Iterable[str] = ()) -> None:
        self.near = near
        self.suggestion = closest(near, among) if near else None
        self.argument: str | None = None  # the one that it is in, where known
        self.formula: str | None = None  # the SQL that it is in
        self.line: int | None = None
        super().__init__(f"{message}. Did you mean '{self.suggestion}'?" if self.suggestion else message)


class ColumnTypeError(UsageError):
    """A mistake that another column type would cure, so guessed types are confirmed before it is believed."""


class UnknownColumn(UsageError):
    """`near` is its name."""


class NotFound(UsageError):
    """A file or an environment variable is not there, which matters only to a step that will run."""


class Refused(UsageError):
    """The server's confinement does not allow it."""

    refused = True


class DataError(PipelineError):
    """The data breaks a rule, or a file cannot be read or written. `rows` is a table of offending rows."""

    def __init__(self, message: str, rows: Any = None) -> None:
        super().__init__(message)
        self.rows = rows


CREDENTIAL = r"password|passwd|pwd|secret|token|api.?key|authorization|credential"  # in the name of a key
_PASSWORDS = (
    r"""(?i)(\b[a-z][\w+]*://[^\s:/@]*:)(?!\$\{[^}]*\}@|\d+/)\S*(?=@)"""
    r"""|([?&;](?:[\w-]*(?:password|passwd|pwd|secret|token|signature|api_?key)|sig)=)(?!\$\{)[^\s&;'"]+"""
)


def without_passwords(text: str) -> str:
    """
    >>> without_passwords("read: postgresql://ann:p@ss@db/shop?sslpassword=x&a=1")
    'read: postgresql://ann:***@db/shop?sslpassword=***&a=1'
    """
    return re.sub(_PASSWORDS, lambda found: f"{found[1] or found[2]}***", text) if "://" in text else text


def closest(word: str, names: Iterable[str], least: float = 0.6) -> str | None:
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
    return best if best is not None and likeness(best) >= least else None
