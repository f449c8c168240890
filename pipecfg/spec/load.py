"""A file or a mapping to a `Config`. Faults of shape are collected, so that `check` can report all at once."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipecfg.errors import ConfigError, Fault, Mistake
from pipecfg.spec.cases import cases
from pipecfg.spec.document import Document, line_of, parse_yaml, read_text
from pipecfg.spec.model import OPTIONS, Config, Job, Step
from pipecfg.spec.scalars import as_text
from pipecfg.spec.templates import with_placeholders

SECTIONS = ("execution",)
KEYS = ("pipeline", "name", "version", "description", "environment", "strategies", "tests", *SECTIONS)


def load(source: str | Path | Mapping[str, Any]) -> Config:
    if isinstance(source, Mapping):
        return _Loader(Document("<config>"), []).config(source, Path.cwd())
    path = Path(source).expanduser()
    text, folder = read_text(path), path.absolute().parent
    try:
        document, root, faults = parse_yaml(text, str(source))
    except ConfigError as error:
        return Config(Document(str(source)), folder, tuple(error.faults))
    return _Loader(document, faults).config(root, folder)


class _Loader:
    def __init__(self, document: Document, faults: list[Fault]) -> None:
        self.document, self.faults = document, faults

    def report(self, line: int | None, message: object) -> None:
        self.faults.append(self.document.fault(line, str(message)))

    def value(self, value: object, line: int | None) -> Any:
        return with_placeholders(value, line, lambda mistake: self.report(mistake.line, mistake))

    def config(self, root: object, folder: Path) -> Config:
        first = 1 if self.document.lines else None
        if not isinstance(root, Mapping):
            self.report(first, "a config is a mapping with the key 'pipeline'" if root else "the config is empty")
            return Config(self.document, folder, tuple(self.faults))
        unknown = {key: Mistake(f"unknown key '{key}'", str(key), KEYS) for key in root if key not in KEYS}
        for key, mistake in unknown.items():
            self.report(line_of(root, key), mistake)
        # A misspelt key is read as the one that was meant, or all that depends on it would be a fault too.
        keys = {mistake.suggestion: key for key, mistake in unknown.items()} | {key: key for key in root}

        def section(name: str) -> tuple[Any, int | None]:
            return root.get(keys.get(name)), line_of(root, keys.get(name), first)

        jobs = self.jobs(*section("pipeline"), end=self.end_of(root, keys.get("pipeline"), len(self.document.lines)))
        environment = self.environment(*section("environment"))
        modules = self.modules(*section("strategies"))
        sections = {}
        for key in SECTIONS:
            value, line = section(key)
            if value is not None:
                last = self.end_of(root, keys[key], len(self.document.lines))
                sections[key] = Step(key, key, line, last, shorthand=self.value(value, line))
        tests = cases(*section("tests"), [job.name for job in jobs], environment, self.report)
        name, description = (None if root.get(key) is None else as_text(root[key]) for key in ("name", "description"))
        return Config(
            self.document, folder, tuple(self.faults), jobs, name, description, environment, sections, modules, tests
        )

    def end_of(self, container: object, key: object, end: int | None) -> int | None:
        """The last line of an entry: the one before the next entry."""
        line = line_of(container, key)
        if line is None or not isinstance(container, list | dict):
            return None
        following = [key + 1] if isinstance(container, list) and isinstance(key, int) else container
        later = [n for each in following if (n := line_of(container, each)) and n >= line and each != key]
        return max(min(later) - 1, line) if later else end

    def environment(self, values: object, line: int | None) -> dict[str, object]:
        if values is not None and not isinstance(values, Mapping):
            self.report(line, "'environment' is a mapping of names to values")
        if not isinstance(values, Mapping):
            return {}
        return {as_text(key): self.value(value, line_of(values, key)) for key, value in values.items()}

    def modules(self, names: object, line: int | None) -> dict[str, int | None]:
        names = [names] if isinstance(names, str) else names or []
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            self.report(line, "'strategies' is a list of Python files or modules")
            return {}
        return {name: line_of(names, index, line) for index, name in enumerate(names)}

    def jobs(self, entries: object, line: int | None, end: int | None) -> tuple[Job, ...]:
        if not isinstance(entries, list) or not entries:
            dashes = ": put a dash before each" if isinstance(entries, Mapping) else ""
            self.report(line, f"the config needs a 'pipeline': a list of jobs or of steps{dashes}")
            return ()
        if not _is_job(entries[0]):
            return (Job("main", "main", line, end, steps=self.steps("main", entries, end)),)
        jobs: dict[str, Job] = {}
        for index, entry in enumerate(entries):
            line, last = line_of(entries, index), self.end_of(entries, index, end)
            if not _is_job(entry):
                hint = "indent a step under its job, and write a job as '- NAME:' with a list of steps below"
                self.report(line, f"this stands among the jobs, but is not one: {hint}")
                continue
            key = _subject(entry)
            name = as_text(key)
            if name in jobs:
                self.report(line, f"there is already a job '{name}'")
            elif not entry[key]:
                self.report(line, f"job '{name}' has no steps")
            steps = self.steps(name, entry[key], last)
            jobs.setdefault(name, Job(name, name, line, last, self.options(entry, key), steps=steps))
        return tuple(jobs.values())

    def steps(self, job: str, entries: list[object], end: int | None) -> tuple[Step, ...]:
        steps = []
        for index, entry in enumerate(entries):
            line, last = line_of(entries, index), self.end_of(entries, index, end)
            if isinstance(entry, str):
                steps.append(Step(entry, job, line, last))
            elif isinstance(entry, Mapping) and entry:
                steps.append(self.step(job, entry, line, last))
            else:
                self.report(line, "a step is '- strategy', or '- strategy:' with its arguments")
        return tuple(steps)

    def step(self, job: str, entry: Mapping[Any, Any], line: int | None, last: int | None) -> Step:
        key = _subject(entry)
        name, given, line = as_text(key), entry[key], line_of(entry, key, line)
        strays = [each for each in entry if each != key and each not in OPTIONS]
        if given is None and strays and not any(Mistake("", str(each), OPTIONS).suggestion for each in strays):
            for each in strays:
                hint = f"if it is an argument, indent it further than '{name}'"
                self.report(line_of(entry, each), f"'{each}' stands beside '{name}', where options go: {hint}")
            options = self.options({k: v for k, v in entry.items() if k not in strays}, key)
            given, lines = {each: entry[each] for each in strays}, entry
        else:
            options, lines = self.options(entry, key), given
        beside = {as_text(each): line_of(entry, each) for each in options}
        if not isinstance(given, Mapping):
            return Step(name, job, line, last, options, shorthand=self.value(given, line), lines=beside)
        at = {each: line_of(lines, each) for each in given}
        arguments = {self.value(as_text(each), at[each]): self.value(given[each], at[each]) for each in given}
        return Step(
            name, job, line, last, options, arguments, lines=beside | {as_text(each): at[each] for each in given}
        )

    def options(self, entry: Mapping[Any, Any], subject: object) -> dict[str, object]:
        for key in entry:
            if key != subject and key not in OPTIONS:
                mistake = Mistake(f"unknown option '{key}'", str(key), OPTIONS)
                hint = f": indent an argument under '{subject}', and put a dash before a new step"
                self.report(line_of(entry, key), mistake if mistake.suggestion else f"{mistake}{hint}")
        return {key: self.value(entry[key], line_of(entry, key)) for key in entry if key != subject and key in OPTIONS}


def _subject(entry: Mapping[Any, Any]) -> Any:
    """The key that names the job or strategy; the others are its options."""
    return next((key for key in entry if key not in OPTIONS), next(iter(entry)))


def _is_job(entry: object) -> bool:
    return isinstance(entry, Mapping) and bool(entry) and isinstance(entry[_subject(entry)], list)
