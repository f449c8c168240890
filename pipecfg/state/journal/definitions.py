"""Names and digests of steps that do not depend on lines, comments or the order of unrelated jobs."""

import inspect
import os
import re
from collections import Counter, deque
from collections.abc import Callable, Mapping
from datetime import date
from functools import cached_property, partial
from numbers import Number
from pathlib import PurePath
from threading import Lock
from types import CodeType
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from pipecfg.bind.pipeline import BoundJob, BoundStep, CompiledPipeline
from pipecfg.bind.signature import Strategy
from pipecfg.security.redaction import is_credential, masked_settings, without_url_passwords
from pipecfg.spec.model import Config
from pipecfg.spec.templates import ContextReference, Template, placeholders
from pipecfg.storage.locations import Location

_NO_MATTER = ("description", "needs", "retry", "timeout", "parallel", "cache")  # options that change no result
_AS_TABLE = r"""(from|join|,)(\s|\\+n|["`])*%s\b"""


class Definition(NamedTuple):
    name: str  # the same while other steps are added or removed
    digest: str  # of the step and all that its input stems from
    outside: str  # of the environment variables that those steps name, and of where a flow starts


class CodeDigests:
    """The digests of the strategies' code, taken before any step runs.

    A run may change a global or a closure, as a counter does, and the program may clear a flag or a list before it
    resumes the run. That is no edit. So a failed run notes its `changes`: the digests that the code has by then, by
    content and in this program, each with the one that it stands for.
    """

    def __init__(self, version: int, earlier: Mapping[str, str]) -> None:
        """`version` is the journal's. `earlier` is what `changes` gave in the earlier attempts."""
        self.version, self._earlier = version, earlier
        self._taken: dict[tuple[str, str], tuple[Callable[[bool], str], str]] = {}  # by the config and the strategy

    def of(self, pipeline: CompiledPipeline) -> dict[str, str]:
        config = pipeline.config
        strategies = {
            step.strategy.name: step.strategy for job in pipeline.all_jobs for step in job.steps if step.binding
        }
        for name, strategy in strategies.items():
            if (config.key, name) not in self._taken:
                take = partial(self._digest, strategy, config)
                now = take(False)
                before = self._earlier and (self._earlier.get(now) or self._earlier.get(take(True)))
                self._taken[config.key, name] = take, before or now
        return {name: self._taken[config.key, name][1] for name in strategies}

    def changes(self) -> dict[str, str]:
        return {now: before for take, before in self._taken.values() for now in {take(False), take(True)} - {before}}

    def _digest(self, strategy: Strategy, config: Config, in_this_program: bool) -> str:
        if self.version == 1:  # such a journal knows only the function's own bytecode
            code = None if strategy.traits.declared else getattr(inspect.unwrap(strategy.function), "__code__", None)
            return digest(spell(code))
        if strategy.traits.declared and strategy.function.__module__.startswith("pipecfg."):
            return ""
        from pipecfg.state.cache.fingerprint import code_as_written

        beside = ((config.folder / name).parent for name in config.modules if name.endswith(".py"))
        return code_as_written(strategy, [*beside, config.folder], in_this_program=in_this_program)


class Definitions:
    def __init__(
        self, pipeline: CompiledPipeline, environment: Mapping[str, object], outer: str, salt: str, code: CodeDigests
    ) -> None:
        """`outer` is a digest of the call that runs the config as a step. `salt` goes into each `outside`."""
        self._outer, self._flow = outer, pipeline.config.flow if pipeline.follows_flow else None
        self._version = code.version
        self._salt = f"{salt} {self._flow and self._flow.start_at}"
        self._jobs, self._environment = {job.name: job for job in pipeline.all_jobs}, environment
        self._found: dict[str, Definition] = {}  # by the id of a step or a job
        self._waiting, self._lock = deque(pipeline.all_jobs), Lock()
        self._code = code.of(pipeline)

    def of(self, step: BoundStep) -> Definition:
        with self._lock:
            while (id := step.spec.id) not in self._found:
                self._add(self._waiting[0])  # each job comes after those that it depends on
                self._waiting.popleft()
        return self._found[id]

    def _add(self, job: BoundJob) -> None:
        upstream = [self._found.get(self._jobs[name].spec.id) for name in sorted(job.depends_on) if name in self._jobs]
        before = [step for name in self._leading_to(job) for step in (self._jobs[name], *self._jobs[name].steps)]
        spelled = {step: self._spell_step(step) for step in [*before, job]}
        # Journals hold these digests, so the text that they are made of must not change.
        jobs = [
            f"Definition(name={earlier.name!r}, digest={earlier.digest!r})" if earlier else "None"
            for earlier in upstream
        ]
        running = digest(f"[{', '.join([repr(self._outer), *jobs, *map(repr, spelled.values())])}]")
        outside = self._with_variables(f"{self._salt} {[earlier and earlier.outside for earlier in upstream]}", spelled)
        seen = Counter[str]()
        for step in job.steps:
            assert step.binding
            places = [
                step.binding.arguments.get(part)
                for name, access in step.strategy.locations.items()
                for part in (name, access.table)
            ]
            name = f"{job.name}/{step.spec.name}" + (f":{digest(spell(places))}" if places else "")
            seen[name] += 1
            text = self._spell_step(step)
            running, outside = (
                digest(f"{running} {text} {self._code[step.strategy.name]}"),
                self._with_variables(outside, {step: text}),
            )
            self._found[step.spec.id] = Definition(f"{name}#{seen[name]}", running, outside)
        self._found[job.spec.id] = Definition(job.name, running, outside)

    def _leading_to(self, job: BoundJob) -> list[str]:
        """Return the jobs that a flow may pass through before it first comes to this one."""
        if not self._flow:
            return []
        paths = [(path.start, path.end) for path in self._flow.paths if path.start != job.name]
        reached = _reachable(self._flow.start_at, paths)
        leading = _reachable(job.name, [(end, start) for start, end in paths])
        return sorted(reached & leading & self._jobs.keys() - {job.name})

    def _spell_step(self, step: BoundStep) -> str:
        spec = step.spec
        if not (spec.arguments or spec.options or spec.shorthand is not None):
            return spec.name
        options = {name: value for name, value in spec.options.items() if name not in _NO_MATTER}
        parts: list[object] = [spec.name, spec.shorthand, dict(spec.arguments), options]
        used: dict[str, object] = {}
        if step.binding and step.strategy.traits.results:  # a query names the environment's tables in plain words
            query = spell(parts).casefold()
            tables = {name: value for name, value in self._environment.items() if not isinstance(value, str | Number)}
            used = {
                name: value
                for name, value in tables.items()
                if re.search(_AS_TABLE % re.escape(name.casefold()), query)
            }
            parts += [dict(used)] if used else []
        for part in parts:  # which grows by the environment's values, since they may use one another
            for placeholder in placeholders(part):
                names = {*placeholder.names, *(path.partition(".")[0] for path in placeholder.references or ())}
                new = {name: self._environment[name] for name in sorted(names & self._environment.keys() - used.keys())}
                used |= new
                parts.append(new)
        return spell(parts)

    def _with_variables(self, earlier: str, steps: Mapping[BoundStep, str]) -> str:
        """Return a digest with the values of the variables that the steps' texts name.

        A URL's password may be renewed, and a step that can only end the run changes no result.
        """
        names = _variables_in(" ".join(text for step, text in steps.items() if step.spec.name not in ("fail", "stop")))
        if self._version == 1:
            names, mask = [name for name in names if not is_credential(name)], masked_in_version_1
        else:
            names, mask = [name for name in names if name not in self._password_variables], without_url_passwords
        return digest(repr([earlier, *(value and mask(value) for value in map(os.environ.get, names))]))

    @cached_property
    def _password_variables(self) -> list[str]:
        """The variables that the config puts into a URL as its password, directly or through a setting."""
        in_steps = (found for job in self._jobs.values() for step in job.steps for found in step.spec.placeholders())
        passwords = [
            template.expressions[index]
            for template in (*placeholders(dict(self._environment)), *in_steps)
            if isinstance(template, Template)
            for index in password_places(template)
        ]
        settings = [self._environment.get(name) for password in passwords for name in password.names]
        return _variables_in(spell([[password.text for password in passwords], settings]))


def _variables_in(text: str) -> list[str]:
    return re.findall(r"""getenv\(\s*\\*['"](\w+)\\*['"]\s*[,)]""", text) if "getenv" in text else []


def password_places(template: Template) -> set[int]:
    """Return the indexes of a template's expressions that stand where a URL has its password."""
    text = template.pieces[0] + "".join(f"${{{index}}}{piece}" for index, piece in enumerate(template.pieces[1:]))
    return {int(name) for name in masked_settings(text, without_url_passwords) if name.isdecimal()}


def masked_in_version_1(text: str) -> str:
    """Mask a text as it is masked in the digests and the names that journals and marks of version 1 hold."""
    passwords = (
        r"""(?i)(\b[a-z][\w+]*://[^\s:/@]*:)(?!\$\{[^}]*\}@|\d+/)\S*(?=@)"""
        r"""|([?&;](?:[\w-]*(?:password|passwd|pwd|secret|token|signature|api_?key)|sig)=)(?!\$\{)[^\s&;'"]+"""
    )
    return re.sub(passwords, lambda found: f"{found[1] or found[2]}***", text) if "://" in text else text


def _reachable(start: str, paths: list[tuple[str, str]]) -> set[str]:
    found = {start}
    while new := {end for origin, end in paths if origin in found} - found:
        found |= new
    return found


def plain(value: object) -> object:
    """Return a value with each object replaced by its type's name, so that its `repr` is the same in every run."""
    if isinstance(value, dict):
        return [(plain(key), plain(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    return str(value) if isinstance(value, str | Number | date | PurePath) else type(value).__name__


def digest(text: str) -> str:
    return xxh3_64_hexdigest(text.encode(errors="backslashreplace"))


def place_of(location: Location) -> str:
    """Return a name for a location that holds no password, and that moves with a project which holds its own state."""
    identity = location.identity
    if not os.environ.get("PIPECFG_HOME") and identity.startswith(root := f"{os.path.realpath(location.folder)}/"):
        identity = identity.removeprefix(root)
    if location.kind != "database":
        return identity
    return f"{identity.removeprefix('database:')}: {location.table or 'a query'}"


def spell(value: object) -> str:
    """Return a config's value as a text that does not depend on its line."""
    match value:
        case Template():
            return f"T{value.pieces}{[expression.text for expression in value.expressions]}"
        case ContextReference():
            return f"{type(value).__name__}:{value.path}"
        case CodeType():
            return f"{value.co_code!r}{value.co_names}{spell(list(value.co_consts))}"
        case dict():
            return spell([list(pair) for pair in value.items()])
        case list():
            return f"[{','.join(map(spell, value))}]"
        case frozenset() | set():
            return spell(sorted(map(repr, value)))
    return repr(value) if type(value).__repr__ is not object.__repr__ else type(value).__name__
