"""What can go wrong. Callers catch `ConfigError` and `StepError`; strategies raise `UsageError` and `DataError`."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from types import TracebackType
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Fault:
    """One problem in a config. `text` is the line as it was typed; a config that is no file has neither."""

    file: str
    line: int | None
    message: str
    text: str = ""
    refused: bool = False  # by the server's confinement

    def seen_from(self, file: str) -> "Fault":
        """Return the fault for a view that shows the lines of one file. Another file's place goes into the message."""
        if self.file == file:
            return self
        place = os.path.relpath(self.file, os.path.dirname(file) or ".") + (f":{self.line}" if self.line else "")
        return Fault(file, None, f"{place}: {self.message}", self.text, self.refused)

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        headline, *details = self.message.split("\n")
        quoted = [f"{self.line} | {self.text}"] if self.text else []
        return "\n    ".join([f"{place}: {headline}", *quoted, *details])


class PipelineError(Exception):
    """The base of every error that pipecfg raises."""

    final = False  # another attempt would fail in the same way
    may_have_acted = False  # its step may have taken effect all the same, as when no answer came

    def __reduce__(self) -> tuple[Any, ...]:
        # Subclasses take other arguments than they keep in `args`, which is all that pickle would pass.
        return _restore, (type(self), self.args), vars(self)


def _restore(kind: type[PipelineError], args: tuple[object, ...]) -> PipelineError:
    error = kind.__new__(kind)
    error.args = args
    return error


def _picklable(read: Callable[[], object]) -> object:
    """Return the value if it can cross to another process, and else None."""
    import pickle

    try:
        pickle.loads(pickle.dumps(value := read()))
    except Exception:  # such as a connection, or a table that cannot be computed
        return None
    return value


class ConfigError(PipelineError):
    """The config has faults, so nothing was run."""

    def __init__(self, faults: Iterable[Fault]) -> None:
        self.faults = sorted(dict.fromkeys(faults), key=lambda fault: (fault.file, fault.line or 0))
        super().__init__(self.faults)

    def __str__(self) -> str:
        return "\n".join(map(str, self.faults))

    @property
    def refused(self) -> bool:
        return any(fault.refused for fault in self.faults)


class Outcome(NamedTuple):
    """How a job has ended."""

    status: str  # succeeded, failed, unfinished or not run
    reason: str = ""


class StepError(PipelineError):
    """A step failed. `input`, `arguments` and `rows` (the bad ones, if any) are there for debugging."""

    def __init__(self, fault: Fault, job: str, step: str) -> None:
        super().__init__(fault, job, step)
        self.fault, self.job, self.step = fault, job, step
        self.file, self.line = fault.file, fault.line
        self.reason = ""  # the message without its place
        self.spec: Any = None  # the step, as the config has it
        self.frames = ""  # of the user's own code, as in a traceback
        self.full_traceback: TracebackType | None = None  # of the cause, with the frames of libraries
        self.number = 0  # of the step, in the order of the run
        self.trace: Any = None  # from `PipelineContext.trace`: the steps up to this one
        self.details: Mapping[str, Any] = {}  # read on demand, since a table may yet have to be computed
        self.others: list[StepError] = []  # of further jobs, under `parallel` or `keep_going`
        self.outcomes: dict[str, Outcome] = {}  # of each job, likewise

    def __str__(self) -> str:
        return "\n".join(str(error.fault) for error in self.failures)

    @property
    def failures(self) -> list["StepError"]:
        """This one and the `others`, in the order of their jobs."""
        return [self, *self.others]

    def __reduce__(self) -> tuple[Any, ...]:
        details = {name: _picklable(partial(self.details.get, name)) for name in ("input", "rows")}
        arguments = self.details.get("arguments", {})
        details["arguments"] = {name: _picklable(partial(arguments.get, name)) for name in arguments}
        cause = _picklable(lambda: self.__cause__)
        state = {"details": details, "spec": None, "full_traceback": None, "__cause__": cause}
        return _restore, (type(self), self.args), vars(self) | state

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


def headlines(error: BaseException) -> list[str]:
    """Return the first line of an error's message, or of each failure that it stands for."""
    failures = error.failures if isinstance(error, StepError) else [error]
    return [str(failure).partition("\n")[0] for failure in failures]


class UsageError(PipelineError):
    """A step asks for something that cannot work, whatever the rows are.

    `near` is the offending word as the user typed it, by which its line is found.
    With `among`, the closest of those names is suggested in its place.
    """

    final = True

    def __init__(self, message: str, near: str | None = None, among: Iterable[str] = ()) -> None:
        self.near = near
        self.suggestion = closest(near, among) if near else None
        self.argument: str | None = None  # the one that it is in, where known
        self.formula: str | None = None  # the SQL that it is in
        self.line: int | None = None
        super().__init__(f"{message}. Did you mean '{self.suggestion}'?" if self.suggestion else message)

    def reword(self, message: str) -> None:
        self.args = (message,)

    @property
    def is_typo(self) -> bool:
        """Whether the suggestion is so close that nothing else can be meant. Digits, as in dated files, don't count."""
        typed, meant = (re.sub(r"\d", "", name or "") for name in (self.near, self.suggestion))
        return bool(self.suggestion) and closest(typed, [meant], least=0.9) is not None


class ColumnTypeError(UsageError):
    """Another column type would cure it, so guessed types are confirmed before it is reported."""


class UnknownColumn(UsageError):
    """A table lacks the column that `near` names."""


class NotFound(UsageError):
    """A file or an environment variable is not there, which matters only to a step that will run."""

    final = False


class Refused(UsageError):
    """The server's confinement does not allow it."""

    refused = True


class CannotResume(PipelineError):
    """Finishing a failed run might repeat an effect or mix two versions. No option of a step handles it."""

    final = True


class DataError(PipelineError):
    """The data breaks a rule, or a file cannot be read or written. `rows` is a table of offending rows."""

    def __init__(self, message: str, rows: Any = None) -> None:
        super().__init__(message)
        self.rows = rows

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (type(self), self.args), {"rows": None}  # a lazy table belongs to its process


class CannotKeepMarks(DataError):
    """The target has no place for marks, and may not be given one. The message says how to make it."""


def closest(word: str, names: Iterable[str], least: float = 0.6) -> str | None:
    """Return the name that was most likely meant.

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
