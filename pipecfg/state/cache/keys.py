"""All that the result of a step or a job depends on."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

from pipecfg.bind.pipeline import BoundJob
from pipecfg.bind.signature import Strategy
from pipecfg.bind.user_modules import own_modules
from pipecfg.bind.values import from_user, is_one_shot
from pipecfg.errors import UsageError
from pipecfg.protocols import Table
from pipecfg.run.call import StepCall
from pipecfg.run.step_context import RunningStep
from pipecfg.spec.templates import Placeholder, ResourceReference, path_prefixes, resolve
from pipecfg.state.cache.digests import Uncacheable, digest
from pipecfg.state.cache.fingerprint import Fingerprint
from pipecfg.state.cache.paths import file_digests, is_remote

MAX_TRIED = 1_000  # of more texts than this in the data, only those that look like paths are taken for one
_AROUND_THE_CACHE = {"description", "needs", "when", "store", "on_failure", "cache"}
_NOW = re.compile(r"\b(now|ago|age)\s*\(|current_time|transaction_time|localtime", re.IGNORECASE)
_RANDOM = re.compile(r"(random|uuid(v\d)?)\s*\(|(using\s+|table)sample\b", re.IGNORECASE)
_TODAY = re.compile(r"\btoday\s*\(|current_date", re.IGNORECASE)


class StepKey:
    """Digests by the name that a message gives each part. Raises `Uncacheable` if a part cannot be told."""

    def __init__(self, call: StepCall, home: Path) -> None:
        self._call, self._home = call, home
        self._arguments, self._data = Fingerprint(), Fingerprint()
        self._functions: dict[str, Strategy] = {}
        self._declared: dict[str, Strategy] = {}  # these touch only their locations, whatever their code names
        self._paths: set[str] = set()
        self.folders: set[Path] = set()  # at which a relative path may start
        self.table_arguments: list[Table] = []  # of functions
        self._modules = own_modules()
        self._seen: dict[str, list[str]] = {}
        if is_one_shot(call.previous):
            raise Uncacheable("its input is a generator")
        self._add(call, whole=True)
        if self._functions:
            self._add_part("the modules under 'strategies'", *call.run.config.modules)
        self.external = self.read_external()
        self.parts = {name: digest(*each) for name, each in self._seen.items()} | self.external
        self.tables: list[Table] = [*self._arguments.tables, *self._data.tables]

    def read_external(self) -> dict[str, str]:
        """Return the parts for code and files, which the step itself could change as it runs."""
        self.code = code = Fingerprint(self._modules)
        parts = {f"the code of '{name}'": code(_code_of(each)) for name, each in self._functions.items()}
        parts |= {f"the code of '{name}'": Fingerprint()(_code_of(each)) for name, each in self._declared.items()}
        run = self._call.run
        if "resources" in code.names and run.resources and any(s.sees_store for s in self._functions.values()):
            raise Uncacheable("it may use a resource")
        folders, texts = {run.config.folder}, set(self._paths)
        if self._functions:
            folders |= {Path.cwd(), *code.folders}
            few = len(self._data.texts) <= MAX_TRIED
            texts |= self._narrow(text for text in self._data.texts if few or "." in text or "/" in text)
            folders |= {Path(text) for text in code.texts if os.path.isabs(text) and os.path.isdir(text)} - {Path("/")}
        self.folders = folders
        return parts | self.files(texts)

    @property
    def has_user_code(self) -> bool:
        strategies = self._declared.values()
        return bool(self._functions) or any(not each.function.__module__.startswith("pipecfg.") for each in strategies)

    def code_after_call(self) -> Fingerprint:
        """Return a fingerprint that has visited the functions, and what they use of modules that they imported."""
        (code := Fingerprint(own_modules()))([_code_of(each) for each in self._functions.values()])
        code.texts = self._narrow(code.texts)
        return code

    @property
    def argument_texts(self) -> set[str]:
        return self._paths

    def _narrow(self, texts: Iterable[str]) -> set[str]:
        return {text for text in texts if not _is_too_broad(text, self._call.run.config.folder)}

    def files(self, texts: Iterable[str]) -> dict[str, str]:
        files, folder = file_digests(texts, self.folders, self._home), self._call.run.config.folder
        return {f"the file {os.path.relpath(path, folder)}": files[path] for path in files}

    def _add_part(self, part: str, *digests: str) -> None:
        self._seen.setdefault(part, []).extend(digests)

    def _add(self, call: StepCall, *, whole: bool) -> None:
        step = call.spec
        if any(isinstance(each, ResourceReference) for each in step.placeholders()):
            raise Uncacheable(f"'{step.name}' uses a resource")
        if call.step.is_incremental:
            raise Uncacheable(f"'{step.name}' is incremental")
        options = {name: each for name, each in call.step.options.items() if not (whole and name in _AROUND_THE_CACHE)}
        if "per" in options and call.run.pending.engine.name == "spark":
            raise Uncacheable("it runs on Spark's workers, and the files that they read cannot be seen")
        items = _resolve(options.pop("foreach", None), call)
        self._add_part("its options", self._data(items), str(call.rejects is None), str(call.one_record))
        if not whole and _resolve(options.get("cache"), call) in (False, "no", "false"):
            raise Uncacheable(f"'{step.name}' has `cache: false`")
        many = isinstance(items, Table | list | tuple | range | set)
        if items is not None and not many:
            raise Uncacheable("the items of its `foreach` cannot be told beforehand")
        for each in [replace(call, names={**call.names, "item": item}) for item in items] if many else [call]:
            options.pop("description", None)
            self._add_part("its options", self._arguments(_resolve(options, each)))
            if isinstance(call.step, BoundJob):
                self._job(call.step, each)
            else:
                self._step(each, whole=whole)

    def _job(self, job: BoundJob, call: StepCall) -> None:
        self._add_part("its input", self._data(call.previous))
        stored: set[str] = set()
        for step in job.steps:
            for placeholder in step.spec.placeholders():
                if _uses_own_results(
                    placeholder, stored, has_previous=step.follows is not None or "per" in job.options
                ):
                    raise Uncacheable(f"'{step.spec.name}' has arguments that only the steps before it can tell")
            self._add(call.of(step, None if step.follows else call.previous), whole=False)
            names = (_resolve(step.options.get(option), call) for option in ("store", "rejects"))
            stored |= {str(name) for name in names if name is not None}

    def _step(self, call: StepCall, *, whole: bool) -> None:
        step, run, binding, strategy = call.spec, call.run, call.step.binding, call.step.strategy
        assert binding
        if binding.input is not None:
            self._add_part("its input", self._data(input := _resolve(binding.input, call)))
            self._paths |= {input} if isinstance(input, str) and not strategy.traits.declared else set()
        elif whole and (strategy.input or call.one_record or "per" in step.options):
            self._add_part("its input", self._data(call.previous))
        arguments = {
            _resolve(name, call): _resolve(value, call, sql=binding.takes_sql(name))
            for name, value in binding.arguments.items()
        }
        fingerprint = Fingerprint()
        self._add_part("its arguments", step.name, fingerprint(arguments))
        self._arguments.tables += fingerprint.tables
        if strategy.traits.declared:
            self._declared_step(strategy, arguments, fingerprint.texts, call)
            return
        self._functions[step.name] = strategy
        self._paths |= fingerprint.texts
        takes_previous = binding.input is None and whole and (strategy.input or "per" in step.options)
        taken_in = call.previous if takes_previous else _resolve(binding.input, call)
        self.table_arguments += [each for each in (*fingerprint.tables, taken_in) if isinstance(each, Table)]
        if any(map(is_remote, self._paths)):
            raise Uncacheable(f"'{step.name}' is given a URL, and what is there may have changed")
        if strategy.sees_store:
            self._add_part("its options", step.job)
            self._stored(run.store.results, call)
            for name in run.environment:
                self._add_part(f"the environment value '{name}'", self._data(_environment_value(name, call)))

    def _declared_step(self, strategy: Strategy, arguments: Mapping[str, Any], texts: set[str], call: StepCall) -> None:
        assert call.step.binding
        traits, self._declared[strategy.name] = strategy.traits, strategy
        if traits.effects or strategy.writes or not traits.cacheable:
            raise Uncacheable(f"'{strategy.name}' always runs")
        locations = call.step.binding.foresee_locations(call.scope, RunningStep(call))
        if not all(each.known and each.is_local for each in locations):
            raise Uncacheable("a read of a database or a URL always runs")
        if any(map(_NOW.search, texts)):
            raise Uncacheable(f"'{strategy.name}' uses the present time")
        if any(map(_RANDOM.search, texts)):
            raise Uncacheable(f"'{strategy.name}' draws random values")
        if any(map(_TODAY.search, texts)):
            self._add_part("the date", date.today().isoformat())
        self._paths |= {each.local_text for each in locations}
        if traits.results:
            wanted = {name.casefold() for name in traits.results(arguments)}
            self._stored([name for name in call.run.store.results if name.casefold() in wanted], call)

    def _stored(self, names: Any, call: StepCall) -> None:
        for name in names:
            if (part := f"the result '{name}'") not in self._seen:
                self._add_part(part, self._data(call.run.store.results[name]))


def _code_of(strategy: Strategy) -> tuple[object, ...]:
    annotations = [each.annotation for each in (*strategy.signature, strategy.rest) if each]
    return strategy.function, annotations, strategy.input and strategy.input.name, strategy.columns


def _resolve(value: object, call: StepCall, *, sql: bool = False) -> Any:
    try:
        return from_user(resolve(value, call.scope, sql=sql))
    except UsageError as error:
        raise Uncacheable(f"the arguments of '{call.spec.name}' cannot be told beforehand") from error


def _environment_value(name: str, call: StepCall) -> object:
    try:
        return call.run.environment[name]
    except UsageError:  # such as a secret that is not set, which a step may never ask for
        return ...


def _uses_own_results(placeholder: Placeholder, stored: set[str], *, has_previous: bool) -> bool:
    """Return whether it takes what the job itself makes."""
    if has_previous and "previous" in placeholder.names:
        return True
    if placeholder.references is None:
        return bool(stored)
    return any(name in stored for path in placeholder.references for name in path_prefixes(path))


def _is_too_broad(text: str, folder: Path) -> bool:
    """In code, `.` and `*` are mostly punctuation, and the project's folder is where other paths start."""
    return not any(map(str.isalnum, text)) or (os.path.isabs(text) and folder.is_relative_to(text))
