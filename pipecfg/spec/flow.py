"""The section `flow`: which job follows which."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pipecfg.errors import UsageError
from pipecfg.spec.document import line_of
from pipecfg.spec.scalars import as_text
from pipecfg.spec.templates import with_condition, with_placeholders

SUCCESS, FAILURE = "end_with_success", "end_with_failure"
CONDITIONS = {
    "always": (),
    "on_success": (),
    "on_failure": (),
    "output_equals": ("value", "field"),
    "expression": ("when",),
}


@dataclass(frozen=True)
class Path:
    start: str
    end: str
    line: int | None
    type: str = "always"
    field: str | None = None
    value: object = None  # to equal; for an expression, the expression

    @property
    def unconditional(self) -> bool:
        """Taken after every success, unless one above it is."""
        return self.type in ("always", "on_success")


@dataclass(frozen=True)
class Flow:
    start_at: str
    paths: tuple[Path, ...]
    max_visits: int
    line: int | None

    def leaving(self, job: str) -> list[Path]:
        return [path for path in self.paths if path.start == job]


def read_flow(
    section: object, line: int | None, jobs: Sequence[str], report: Callable[[UsageError], None]
) -> Flow | None:
    """None if it has a fault."""
    reader = _Reader(jobs)
    flow = reader.flow(section, line)
    for mistake in reader.mistakes:
        report(mistake)
    return None if reader.mistakes else flow


class _Reader:
    def __init__(self, jobs: Sequence[str]) -> None:
        self.jobs = jobs
        self.mistakes: list[UsageError] = []

    def fault(self, line: int | None, message: str, near: str | None = None, among: Sequence[str] = ()) -> UsageError:
        self.mistakes.append(mistake := UsageError(message, near, among))
        mistake.line = line
        return mistake

    def fields(self, what: str, given: Any, line: int | None, needed: Sequence[str], *others: str) -> Mapping[str, Any]:
        if not isinstance(given, Mapping):
            self.fault(line, f"{what} is a mapping with {' and '.join(needed)}")
            return {}
        known = [*needed, *others]
        unknown = [key for key in given if key not in known]
        meant = [
            self.fault(line_of(given, key), f"{what} has no key '{key}'", str(key), known).suggestion for key in unknown
        ]
        for key in needed:
            if key not in given and key not in meant:
                self.fault(line, f"{what} needs '{key}'")
        return given

    def job(self, given: Mapping[str, Any], key: str, *ends: str) -> str:
        name = as_text(given.get(key))
        if key in given and name not in (*self.jobs, *ends):
            self.fault(line_of(given, key), f"there is no job '{name}'", name, [*self.jobs, *ends])
        return name

    def flow(self, section: object, line: int | None) -> Flow:
        given = self.fields("'flow'", section, line, ["paths"], "start_at", "max_visits")
        entries, visits = given.get("paths", []), given.get("max_visits", 100)
        if not isinstance(entries, list):
            self.fault(line_of(given, "paths"), "'paths' is a list of {from, to, condition}")
            entries = []
        if type(visits) is not int or visits < 1:
            self.fault(line_of(given, "max_visits"), "'max_visits' is a whole number, 1 or more")
        start = self.job(given, "start_at") if "start_at" in given else next(iter(self.jobs), "")
        return Flow(start, tuple(self.path(each, line_of(entries, n)) for n, each in enumerate(entries)), visits, line)

    def path(self, entry: object, line: int | None) -> Path:
        given = self.fields("a path", entry, line, ["from", "to"], "condition", "description")
        start, end = self.job(given, "from"), self.job(given, "to", SUCCESS, FAILURE)
        condition, at = given.get("condition") or "always", line_of(given, "condition")
        condition = {"type": condition} if isinstance(condition, str) else condition
        kind = as_text(condition.get("type")) if isinstance(condition, Mapping) and "type" in condition else None
        if kind is None:
            self.fields("a condition", condition, at, ["type"], "field", "value", "when")
        elif kind not in CONDITIONS:
            message = f"unknown condition '{kind}' (there are: {', '.join(CONDITIONS)})"
            self.fault(line_of(condition, "type", at), message, kind, list(CONDITIONS))
        else:
            self.fields(f"'{kind}'", condition, at, ["type", *CONDITIONS[kind][:1]], *CONDITIONS[kind][1:])
            key, read = ("when", with_condition) if kind == "expression" else ("value", with_placeholders)
            value = read(condition.get(key), line_of(condition, key, at), self.mistakes.append)
            return Path(start, end, line, kind, as_text(condition["field"]) if "field" in condition else None, value)
        return Path(start, end, line)
