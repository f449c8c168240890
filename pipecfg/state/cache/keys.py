"""The cache key of a step or a job: all that its result depends on."""

import os
import re
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import date
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from pipecfg.bind.pipeline import BoundJob
from pipecfg.bind.signature import Strategy
from pipecfg.bind.user_modules import own_modules
from pipecfg.bind.values import from_user, is_one_shot
from pipecfg.errors import UsageError
from pipecfg.protocols import Table
from pipecfg.run.state import RunningStep, StepCall
from pipecfg.spec.templates import Placeholder, ResourceReference, path_prefixes, resolve
from pipecfg.state.cache.digests import Uncacheable, digest
from pipecfg.state.cache.fingerprint import Fingerprint, code_of, environment_digest
from pipecfg.state.cache.reads import READ, Recording, expand_path, is_known_library, replay, require_seen, state_of

_AROUND_THE_CACHE = {"description", "needs", "when", "store", "on_failure", "cache"}
_NOW = re.compile(r"\b(now|ago|age)\s*\(|current_time|transaction_time|localtime", re.IGNORECASE)
_RANDOM = re.compile(r"(random|uuid(v\d)?)\s*\(|(using\s+|table)sample\b", re.IGNORECASE)
_TODAY = re.compile(r"\btoday\s*\(|current_date", re.IGNORECASE)
_URL = re.compile(r"(?!file://)[A-Za-z][\w+:.-]*://\S+")
_IMPORTED: WeakKeyDictionary[ModuleType, tuple[object, str]] = WeakKeyDictionary()  # its import, and its file then


class StepKey:
    """The `parts` of a key are digests, under the names that messages give them, such as "its arguments".

    Making one raises `Uncacheable` if the step depends on something that cannot be compared or seen.
    """

    def __init__(self, call: StepCall, home: Path) -> None:
        self._call, self._home = call, home
        self._data = Fingerprint()  # of inputs, options and stored results
        self._arguments: list[Fingerprint] = []  # one for each call
        self._functions: dict[str, Strategy] = {}
        self._declared: dict[str, Strategy] = {}  # these touch only their locations, whatever their code names
        self._paths: set[str] = set()  # of the steps' locations
        self._modules = self._own_modules()
        self._seen: dict[str, list[str]] = {}
        if is_one_shot(call.previous):
            raise Uncacheable("its input is a generator")
        self._add(call, whole=True)
        if self._functions:
            self._add_part("the modules under 'strategies'", *call.run.config.modules)
            self._add_part("the working or home folder", os.getcwd(), os.path.expanduser("~"))  # where paths start
        code, self._external = self._read_external()
        self._require_seen(code)
        self._was_memoised = any(function.cache_info().currsize for function in code.memoised)
        self.parts = {name: digest(*parts) for name, parts in self._seen.items()} | self._external
        self.tables: list[Table] = [table for given in (*self._arguments, self._data) for table in given.tables]

    def observe(self, recording: Recording) -> dict[str, Any]:
        """Return what only the call has shown that it depends on. Raise `Uncacheable` if a hit could be wrong."""
        now = self._read_external()[1]
        if changed := [name for name in now | self._external if now.get(name) != self._external.get(name)]:
            raise Uncacheable(f"{changed[0].replace('the code of', 'a global or closure of')} changed while it ran")
        code = self._fingerprint_after_call()
        self._require_seen(code)
        is_alone = threading.current_thread() is threading.main_thread()
        if self._was_memoised or (not is_alone and any(function.cache_info().hits for function in code.memoised)):
            raise Uncacheable("it uses a memoised function, and pipecfg cannot see what that read for another call")
        states = recording.states()
        if self._functions or any(not _is_standard(strategy) for strategy in self._declared.values()):
            states |= {(READ, file): state for file, state in self._sources().items()}
        return {
            "files": [[*use, state] for use, state in states.items()],
            "environment": environment_digest() if {"environ", "getenv", "expandvars"} & code.names else None,
        }

    def first_change(self, observed: dict[str, Any]) -> str:
        """Name the first dependency from `observe` that has changed, or return "" if none has."""
        if observed["environment"] not in (None, environment_digest()):
            return "an environment variable changed"
        try:
            for kind, path, state in observed["files"]:
                if state_of(kind, path) != state:
                    return f"{self._label(path)} changed"
        except Uncacheable as error:
            return str(error)
        for kind, path, _ in observed["files"]:
            replay(kind, path)
        return ""

    def _read_external(self) -> tuple[Fingerprint, dict[str, str]]:
        """Return the fingerprint of the functions, and the parts for code and files, which the step could change."""
        code, run = Fingerprint(self._modules, self._packages()), self._call.run
        parts = {f"the code of '{name}'": code(code_of(strategy)) for name, strategy in self._functions.items()}
        for name, strategy in self._declared.items():
            parts[f"the code of '{name}'"] = Fingerprint()(code_of(strategy))
        if "resources" in code.names and run.resources and any(s.sees_store for s in self._functions.values()):
            raise Uncacheable("it may use a resource")
        paths = {str(path) for text in self._paths for path in expand_path(text, run.config.folder, self._home)}
        return code, parts | {self._label(path): state_of(READ, path) for path in sorted(paths)}

    def _own_modules(self) -> list[ModuleType]:
        """Return the user's modules. While another project runs beside this one, `sys.modules` may lack ours."""
        ours = (module for module in list(self._call.run.modules.modules.values()) if getattr(module, "__file__", None))
        return list(dict.fromkeys([*own_modules(), *ours]))

    def _packages(self) -> set[str]:
        """Return the installed packages that the functions are from. Their code is followed as the user's is."""
        modules = (str(getattr(strategy.function, "__module__", "")) for strategy in self._functions.values())
        return {package for module in modules if not is_known_library(package := module.partition(".")[0])}

    def _fingerprint_after_call(self) -> Fingerprint:
        """Visit the functions again, and all of each module that they have imported meanwhile."""
        modules = self._own_modules()
        code = Fingerprint(modules, self._packages())
        code([code_of(strategy) for strategy in self._functions.values()])
        for module in modules if self._functions else ():
            if module not in self._modules and (file := Path(str(module.__file__))).is_file():
                with suppress(SyntaxError):  # it has been edited, which `_sources` reports
                    code(FunctionType(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module)))
        return code

    def _require_seen(self, code: Fingerprint) -> None:
        """Check the functions, and the code in what they are given. A declared strategy names its files itself."""
        if not self._functions:
            return
        parts = code, self._data, *self._arguments
        names = {name for part in parts for name in part.names}
        texts = code.texts.union(*(arguments.texts for arguments in self._arguments))
        if "getattr" in names:
            names |= texts
        for text in texts if names & {"__import__", "import_module"} else ():
            code.note_library(text)
        libraries = {library for part in parts for library in part.libraries}
        if not all(map(_is_standard, self._declared.values())):  # one may hand a path to the next step of a job
            libraries.add("pathlib")
        require_seen(libraries, names)

    def _sources(self) -> dict[str, str]:
        """Return a digest of each of the user's modules. Raise `Uncacheable` if one is no longer what was imported."""
        sources = {}
        for module in self._own_modules():
            file = os.path.abspath(str(module.__file__))
            sources[file] = state_of(READ, file)
            if module not in _IMPORTED or _IMPORTED[module][0] is not module.__spec__:  # a reload gives a new spec
                _IMPORTED[module] = module.__spec__, sources[file]
            if _IMPORTED[module][1] != sources[file]:
                raise Uncacheable(f"{Path(file).name} has changed since it was imported")
        if not self._call.run.modules.is_current():
            raise Uncacheable("a module has changed since it was imported")
        return sources

    def _label(self, path: str) -> str:
        return f"the file {os.path.relpath(path, self._call.run.config.folder)}"

    def _add_part(self, part: str, *digests: str) -> None:
        self._seen.setdefault(part, []).extend(digests)

    def _add(self, call: StepCall, *, whole: bool) -> None:
        """Add the parts of a step or a job. It is the `whole` that is cached, or else a step of that job."""
        step = call.spec
        if any(isinstance(placeholder, ResourceReference) for placeholder in step.placeholders()):
            raise Uncacheable(f"'{step.name}' uses a resource")
        if call.step.is_incremental:
            raise Uncacheable(f"'{step.name}' is incremental")
        options = {
            name: value for name, value in call.step.options.items() if not (whole and name in _AROUND_THE_CACHE)
        }
        if "per" in options and call.run.pending.engine.name == "spark":
            raise Uncacheable("it runs on Spark's workers, and the files that they read cannot be seen")
        items = _resolve(options.pop("foreach", None), call)
        self._add_part("its options", self._data(items), str(call.rejects is None), str(call.one_record))
        if not whole and _resolve(options.get("cache"), call) in (False, "no", "false"):
            raise Uncacheable(f"'{step.name}' has `cache: false`")
        many = isinstance(items, Table | list | tuple | range | set)
        if items is not None and not many:
            raise Uncacheable("the items of its `foreach` cannot be told beforehand")
        for item_call in [replace(call, names={**call.names, "item": item}) for item in items] if many else [call]:
            options.pop("description", None)
            self._add_part("its options", self._data(_resolve(options, item_call)))
            if isinstance(call.step, BoundJob):
                self._add_job(call.step, item_call)
            else:
                self._add_step(item_call, whole=whole)

    def _add_job(self, job: BoundJob, call: StepCall) -> None:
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

    def _add_step(self, call: StepCall, *, whole: bool) -> None:
        step, run, binding, strategy = call.spec, call.run, call.step.binding, call.step.strategy
        assert binding
        input = _resolve(binding.input, call)
        if binding.input is not None:
            self._add_part("its input", self._data(input))
        elif whole and (strategy.input or call.one_record or "per" in step.options):
            self._add_part("its input", self._data(call.previous))
        arguments = {
            _resolve(name, call): _resolve(value, call, sql=binding.takes_sql(name))
            for name, value in binding.arguments.items()
        }
        self._arguments.append(given := Fingerprint())
        self._add_part("its arguments", step.name, given(arguments))
        locations = binding.foresee_locations(call.scope, RunningStep(call))
        if strategy.traits.declared:
            self._add_declared(strategy, arguments, given.texts, call)
        elif any(isinstance(text, str) and _URL.fullmatch(text) for text in (input, *given.texts)):
            raise Uncacheable(f"'{step.name}' is given a URL, and what is there may have changed")
        else:
            self._functions[step.name] = strategy
        if not all(location.known and location.is_local for location in locations):
            raise Uncacheable("a read of a database or a URL always runs")
        self._paths |= {location.local_text for location in locations if not location.writes}
        if strategy.sees_store:
            self._add_part("its options", step.job)
            self._add_stored(run.store.results, call)
            for name in run.environment:
                self._add_part(f"the environment value '{name}'", self._data(_environment_value(name, call)))

    def _add_declared(self, strategy: Strategy, arguments: Mapping[str, Any], texts: set[str], call: StepCall) -> None:
        traits, self._declared[strategy.name] = strategy.traits, strategy
        if traits.effects or strategy.writes or not traits.cacheable:
            raise Uncacheable(f"'{strategy.name}' always runs")
        if any(map(_NOW.search, texts)) or (strategy.name == "check" and arguments.get("fresh")):
            raise Uncacheable(f"'{strategy.name}' uses the present time")
        if any(map(_RANDOM.search, texts)):
            raise Uncacheable(f"'{strategy.name}' draws random values")
        if any(map(_TODAY.search, texts)):
            self._add_part("the date", date.today().isoformat())
        if traits.results:
            wanted = {name.casefold() for name in traits.results(arguments)}
            self._add_stored([name for name in call.run.store.results if name.casefold() in wanted], call)
            for name in (name for name in call.run.environment if name.casefold() in wanted):
                self._add_part(f"the environment value '{name}'", self._data(_environment_value(name, call)))

    def _add_stored(self, names: Iterable[str], call: StepCall) -> None:
        for name in names:
            if (part := f"the result '{name}'") not in self._seen:
                self._add_part(part, self._data(call.run.store.results[name]))


def _is_standard(strategy: Strategy) -> bool:
    return strategy.function.__module__.startswith("pipecfg.")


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
    """Return whether a placeholder takes a value that its own job makes."""
    if has_previous and "previous" in placeholder.names:
        return True
    if placeholder.references is None:
        return bool(stored)
    return any(name in stored for path in placeholder.references for name in path_prefixes(path))
