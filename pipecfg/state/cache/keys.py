"""All that the result of a step or a job depends on."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

from pipecfg.bind.arguments import bind
from pipecfg.bind.signature import Strategy
from pipecfg.bind.values import from_user, is_one_shot
from pipecfg.errors import UsageError
from pipecfg.protocols import Table
from pipecfg.run.call import Call
from pipecfg.spec.model import JobSpec, StepSpec
from pipecfg.spec.templates import Placeholder, Resource, resolve
from pipecfg.state.cache.digests import Uncacheable, digest
from pipecfg.state.cache.fingerprint import Fingerprint
from pipecfg.state.cache.paths import file_digests, is_remote

MAX_TRIED = 1_000  # of more texts than this in the data, only those that look like paths are taken for one
_OUTSIDE = {"description", "when", "store", "on_failure", "cache"}  # options that act around the cache
_NEVER_ALIKE = {"insert", "run_pipeline", "load"}  # although they plan; what `load` gives has the file's times
_LISTING = {"listdir", "scandir", "walk", "glob", "iglob", "rglob", "iterdir"}
_NOW = re.compile(r"\bnow\s*\(|current_time|transaction_time|localtime", re.IGNORECASE)
_TODAY = re.compile(r"\btoday\s*\(|current_date", re.IGNORECASE)


class Key:
    """In parts, each named as a sentence would name it. Raises `Uncacheable` if something cannot be told."""

    def __init__(self, call: Call, home: Path) -> None:
        self._call, self._home = call, home
        self._given, self._data = Fingerprint(), Fingerprint()
        self._strategies: dict[str, Strategy] = {}
        self._paths: set[str] = set()
        self.folders: set[Path] = set()  # at which a relative path may start
        self.table_arguments: list[Table] = []  # of functions
        self._seen: dict[str, list[str]] = {}
        if is_one_shot(call.previous):
            raise Uncacheable("its input is a generator")
        self._add(call, whole=True)
        self.parts = {name: digest(*each) for name, each in self._seen.items()} | self.surroundings()
        self.tables: list[Table] = [*self._given.tables, *self._data.tables]

    def surroundings(self) -> dict[str, str]:
        """The parts that the step itself could change as it runs."""
        code = Fingerprint()
        parts = {f"the code of '{name}'": code(_code_of(each)) for name, each in self._strategies.items()}
        session = self._call.session
        if "resources" in code.names and session.resources and any(s.sees_store for s in self._strategies.values()):
            raise Uncacheable("it may use a resource")
        folders, texts = {session.config.folder}, set(self._paths)
        if self._strategies:
            folders |= {Path.cwd(), *code.folders}
            few = len(self._data.texts) <= MAX_TRIED
            met = {*code.texts, *(text for text in self._data.texts if few or "." in text or "/" in text)}
            lists = bool(code.names & _LISTING)
            texts |= {text for text in met if lists or not _is_everything(text, session.config.folder)}
            folders |= {Path(text) for text in code.texts if os.path.isabs(text) and os.path.isdir(text)} - {Path("/")}
        self.folders = folders
        return parts | self.files(texts)

    def files(self, texts: Iterable[str]) -> dict[str, str]:
        files, folder = file_digests(texts, self.folders, self._home), self._call.session.config.folder
        return {f"the file {os.path.relpath(path, folder)}": files[path] for path in files}

    def _note(self, part: str, *digests: str) -> None:
        self._seen.setdefault(part, []).extend(digests)

    def _add(self, call: Call, *, whole: bool) -> None:
        step = call.step
        if any(isinstance(each, Resource) for each in step.placeholders()):
            raise Uncacheable(f"'{step.name}' uses a resource")
        options = {name: each for name, each in step.options.items() if not (whole and name in _OUTSIDE)}
        items = _resolved(options.pop("foreach", None), call)
        self._note("its options", self._data(items), str(call.rejects is None), str(call.one_record))
        if not whole and _resolved(options.get("cache"), call) in (False, "no", "false"):
            raise Uncacheable(f"'{step.name}' has `cache: false`")
        many = isinstance(items, Table | list | tuple | range | set)
        if items is not None and not many:
            raise Uncacheable("the items of its `foreach` cannot be told beforehand")
        for each in [replace(call, names={**call.names, "item": item}) for item in items] if many else [call]:
            options.pop("description", None)
            self._note("its options", self._given(_resolved({**call.session.defaults, **options}, each)))
            if isinstance(step, JobSpec):
                self._job(step, each)
            else:
                self._step(each, whole=whole)

    def _job(self, job: JobSpec, call: Call) -> None:
        self._note("its input", self._data(call.previous))
        stored: set[str] = set()
        before: StepSpec | None = None
        for step in job.steps:
            for placeholder in step.placeholders():
                if _looks_within(placeholder, stored, has_previous=before is not None or "per" in job.options):
                    raise Uncacheable(f"'{step.name}' has arguments that only the steps before it can tell")
            self._add(call.of(step, None if before else call.previous, before), whole=False)
            names = (_resolved(step.options.get(option), call) for option in ("store", "rejects"))
            stored, before = stored | {str(name) for name in names if name is not None}, step

    def _step(self, call: Call, *, whole: bool) -> None:
        step, session = call.step, call.session
        strategy = session.registry[step.name]
        binding = bind(strategy, step, opens_job=call.before is None)
        if binding.input is not None:
            self._note("its input", self._data(input := _resolved(binding.input, call)))
            self._paths |= {input} if isinstance(input, str) and not strategy.standard else set()
        elif whole and (strategy.input or call.one_record or "per" in step.options):
            self._note("its input", self._data(call.previous))
        arguments = {
            _resolved(name, call): _resolved(value, call, sql=binding.takes_sql(name))
            for name, value in binding.arguments.items()
        }
        given = Fingerprint()
        self._note("its arguments", step.name, given(arguments))
        self._given.tables += given.tables
        if strategy.standard:
            self._standard(strategy, arguments, given.texts, call)
            return
        self._strategies[step.name] = strategy
        self._paths |= given.texts
        takes_previous = binding.input is None and whole and (strategy.input or "per" in step.options)
        taken_in = call.previous if takes_previous else _resolved(binding.input, call)
        self.table_arguments += [each for each in (*given.tables, taken_in) if isinstance(each, Table)]
        if any(map(is_remote, self._paths)):
            raise Uncacheable(f"'{step.name}' is given a URL, and what is there may have changed")
        if strategy.sees_store:
            self._note("its options", step.job)
            self._stored(session.results, call)
            for name in session.environment:
                self._note(f"the environment value '{name}'", self._data(_environment_value(name, call)))

    def _standard(self, strategy: Strategy, arguments: Mapping[str, Any], texts: set[str], call: Call) -> None:
        traits, location = strategy.traits, arguments.get(strategy.traits.reads or "")
        if always_runs(strategy):
            raise Uncacheable(f"'{strategy.name}' always runs")
        if traits.reads and (not isinstance(location, str) or "://" in location or "::" in location):
            raise Uncacheable("a read of a database or a URL always runs")
        if any(map(_NOW.search, texts)):
            raise Uncacheable(f"'{strategy.name}' uses the present time")
        if any(map(_TODAY.search, texts)):
            self._note("the date", date.today().isoformat())
        self._paths |= {location} if isinstance(location, str) else set()
        if traits.names_results:
            wanted = {name.casefold() for name in traits.names_results(arguments)}
            self._stored([name for name in call.session.results if name.casefold() in wanted], call)

    def _stored(self, names: Any, call: Call) -> None:
        for name in names:
            if (part := f"the result '{name}'") not in self._seen:
                self._note(part, self._data(call.session.results[name]))


def always_runs(strategy: Strategy) -> bool:
    traits = strategy.traits
    return strategy.standard and (not traits.plans or bool(traits.writes) or strategy.function.__name__ in _NEVER_ALIKE)


def _code_of(strategy: Strategy) -> tuple[object, ...]:
    annotations = [each.annotation for each in (*strategy.signature, strategy.rest) if each]
    return strategy.function, annotations, strategy.input and strategy.input.name, strategy.columns


def _resolved(value: object, call: Call, *, sql: bool = False) -> Any:
    try:
        return from_user(resolve(value, call.scope, sql=sql))
    except UsageError as mistake:
        raise Uncacheable(f"the arguments of '{call.step.name}' cannot be told beforehand") from mistake


def _environment_value(name: str, call: Call) -> object:
    try:
        return call.session.environment[name]
    except UsageError:  # such as a secret that is not set, which a step may never ask for
        return ...


def _looks_within(placeholder: Placeholder, stored: set[str], *, has_previous: bool) -> bool:
    """Whether it takes what the job itself makes."""
    if has_previous and "previous" in placeholder.names:
        return True
    if placeholder.references is None:
        return bool(stored)
    return any(name in stored for path in placeholder.references for name in _starts(path))


def _starts(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.rpartition(".")[0]


def _is_everything(text: str, folder: Path) -> bool:
    """In code, `.` and `*` are mostly punctuation, and the project's folder is where other paths start."""
    return not any(map(str.isalnum, text)) or (os.path.isabs(text) and folder.is_relative_to(text))
