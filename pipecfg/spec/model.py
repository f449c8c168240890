"""A config, as the checker and the runner see it."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from pipecfg.errors import Fault, UsageError
from pipecfg.spec.document import Document
from pipecfg.spec.templates import Placeholder, placeholders
from pipecfg.spec.yaml_hints import yaml_hint

if TYPE_CHECKING:
    from pipecfg.spec.flow import Flow
    from pipecfg.spec.triggers import Trigger

OPTIONS = (
    "description",
    "needs",
    "when",
    "store",
    "on_failure",
    "cache",
    "foreach",
    "per",
    "parallel",
    "rejects",
    "max_rejects",
    "retry",
    "timeout",
)


@dataclass(frozen=True)
class StepSpec:
    """A call of the strategy `name`. Values may hold placeholders."""

    name: str
    job: str
    line: int | None
    last_line: int | None
    options: Mapping[str, object] = field(default_factory=dict)
    arguments: Mapping[str | Placeholder, object] = field(default_factory=dict)
    shorthand: object = None
    lines: Mapping[str, int | None] = field(default_factory=dict)  # of each argument
    file: str = ""
    index: int = 0  # its place in its job

    @property
    def id(self) -> str:
        """A name that no other step has, and that stays the same from run to run."""
        return f"{self.file}:{self.job}/{self.index}"

    def placeholders(self) -> Iterator[Placeholder]:
        return placeholders([self.shorthand, dict(self.arguments), *self.options.values()])


@dataclass(frozen=True)
class JobSpec(StepSpec):
    """A step that is made of steps."""

    steps: tuple[StepSpec, ...] = ()

    @property
    def id(self) -> str:
        return f"{self.file}:{self.job}"

    def with_steps(self, steps: Iterable[StepSpec]) -> "JobSpec":
        numbered = (replace(step, file=self.file, index=index) for index, step in enumerate(steps))
        return replace(self, steps=tuple(numbered))


@dataclass(frozen=True)
class TestSpec:
    """An entry of `tests`."""

    name: str
    line: int | None
    job: str
    given: Mapping[str, object]
    environment: Mapping[str, object]
    input: object
    expect: object
    lines: Mapping[str, int | None]  # of each name under `given`


@dataclass(frozen=True)
class Config:
    document: Document
    folder: Path
    faults: tuple[Fault, ...] = ()
    jobs: tuple[JobSpec, ...] = ()
    name: str | None = None
    description: str | None = None
    environment: Mapping[str, object] = field(default_factory=dict)
    sections: Mapping[str, StepSpec] = field(default_factory=dict)  # of settings; the value of each is its `shorthand`
    resources: Mapping[str, StepSpec] = field(default_factory=dict)  # each like a step, named for its type
    flow: "Flow | None" = None
    has_flow: bool = False  # even if it has a fault
    finally_: JobSpec | None = None
    modules: Mapping[str, int | None] = field(default_factory=dict)  # what `strategies` lists, with its line
    modules_folder: Path | None = None  # where those are found, if not in `folder`
    tests: tuple[TestSpec, ...] = ()
    triggers: tuple["Trigger", ...] = ()

    def fault(self, step: StepSpec, problem: BaseException, message: str | None = None) -> Fault:
        """Return a step's problem as a fault, at the most exact line that can be found for it."""
        line = self._line_of(problem, step) if isinstance(problem, UsageError) else step.line
        advice = (
            yaml_hint(problem, self.document.lines[line - 1], OPTIONS - step.options.keys())
            if line and isinstance(problem, UsageError)
            else None
        )
        fault = self.document.fault(line, "\n".join(filter(None, [message or str(problem), advice])))
        return replace(fault, refused=getattr(problem, "refused", False) is True)

    def _line_of(self, error: UsageError, step: StepSpec) -> int | None:
        start = error.line or step.lines.get(error.argument or "") or step.line
        if start and error.near and step.line and step.last_line and start >= step.line:
            word = re.compile(rf"(?<!\w){re.escape(error.near)}(?!\w)", re.IGNORECASE)
            for number in range(start, step.last_line + 1):
                if word.search(re.sub(r"(^|\s)#.*", "", self.document.lines[number - 1])):
                    return number
        return start
