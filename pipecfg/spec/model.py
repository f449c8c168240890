"""A config, as the checker and the runner see it."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pipecfg.errors import Fault, UsageError
from pipecfg.spec.document import Document
from pipecfg.spec.templates import Placeholder, placeholders
from pipecfg.spec.yaml_advice import yaml_hint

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
    "incremental",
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
    sql_file: tuple[str, Document] | None = None  # the argument whose text is from a file, and that file

    @cached_property
    def id(self) -> str:
        """A name that no other step has, and that stays the same from run to run."""
        return f"{self.file}:{self.job}/{self.index}"

    def placeholders(self) -> Iterator[Placeholder]:
        if self.shorthand is None and not self.arguments and not self.options:
            return iter(())
        return placeholders([self.shorthand, dict(self.arguments), *self.options.values()])


@dataclass(frozen=True)
class JobSpec(StepSpec):
    """A step that is made of steps."""

    steps: tuple[StepSpec, ...] = ()

    @cached_property
    def id(self) -> str:
        return f"{self.file}:{self.job}"

    def with_steps(self, steps: Iterable[StepSpec]) -> "JobSpec":
        numbered = (replace(step, file=self.file, index=index) for index, step in enumerate(steps))
        return replace(self, steps=tuple(numbered))


@dataclass(frozen=True, eq=False, repr=False)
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
    file: str = ""


@dataclass(frozen=True, eq=False, repr=False)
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
    modules_folder: Path | None = None  # where those and its SQL files are found, if not in `folder`
    known_as: str | None = None  # the `key` of the config of which it is another version
    tests: tuple[TestSpec, ...] = ()
    triggers: tuple["Trigger", ...] = ()
    includes: tuple[str, ...] = ()  # the patterns
    included: Mapping[str, Document] = field(default_factory=dict)  # by the `file` of each

    @property
    def key(self) -> str:
        """What the config's marks and unfinished runs are kept under."""
        return self.known_as or Path(self.document.file).name + (
            f" {self.name}" if self.document.file == "<config>" and self.name else ""
        )

    def label_of(self, relative: str | Path) -> str:
        """Return the name for messages of a file in the config's folder."""
        return os.path.normpath(Path(self.document.file).parent / relative)

    def document_of(self, part: StepSpec | TestSpec) -> Document:
        return self.included.get(part.file, self.document)

    def fault(self, step: StepSpec, problem: BaseException, message: str | None = None) -> Fault:
        """Return a step's problem as a fault, at the most exact line that can be found for it."""
        document, line, advice = self.document_of(step), step.line, None
        if isinstance(problem, UsageError):
            start = problem.line or step.lines.get(problem.argument or "") or step.line
            is_inside = start and step.line and start >= step.line
            line = _find(problem.near, document, start, step.last_line, "#") if is_inside else None
            if step.sql_file and problem.argument in (None, step.sql_file[0]):
                sql = step.sql_file[1]
                if (in_sql := _find(problem.near, sql, 1, len(sql.lines), "--")) or (problem.argument and not line):
                    document, line, start = sql, in_sql, 1
            line = line or start
            if line and document is self.document_of(step):
                advice = yaml_hint(problem, document.lines[line - 1], OPTIONS - step.options.keys())
        fault = document.fault(line, "\n".join(filter(None, [message or str(problem), advice])))
        return replace(fault, refused=getattr(problem, "refused", False) is True)


def _find(word: str | None, document: Document, first: int | None, last: int | None, comment: str) -> int | None:
    """Return the first of these lines that has the word, outside a comment."""
    if not (word and first and last):
        return None
    pattern = re.compile(rf"(?<!\w){re.escape(word)}(?!\w)", re.IGNORECASE)
    texts = (
        (number, re.sub(rf"(^|\s){comment}.*", "", document.lines[number - 1])) for number in range(first, last + 1)
    )
    return next((number for number, text in texts if pattern.search(text)), None)
