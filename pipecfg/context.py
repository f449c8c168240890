"""`PipelineContext`: loads a config, and puts the checker and the runner to work on it."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

from toolz import concat

from pipecfg.bind.declared_columns import declared
from pipecfg.bind.registry import Registry
from pipecfg.bind.scope import Environment, Unknown
from pipecfg.bind.signature import strategy_of
from pipecfg.bind.user_modules import Modules
from pipecfg.bind.values import View, from_user
from pipecfg.check.checker import check
from pipecfg.check.outline import JobOutline, last_uses
from pipecfg.check.test_cases import given_faults
from pipecfg.errors import ConfigError, Fault, NotFound, Refused, UsageError
from pipecfg.protocols import Engine, EngineName, Function
from pipecfg.run.events import Listeners
from pipecfg.run.resources import Factory, Resources, Wait
from pipecfg.run.runner import Keep, Programme, Runner
from pipecfg.run.state import Run
from pipecfg.run.step_context import RunningStep
from pipecfg.security.confinement import guard, nested
from pipecfg.security.redaction import Secrets
from pipecfg.spec.load import FINALLY, load
from pipecfg.spec.model import Config
from pipecfg.strategies import RESOURCE_TYPES, STANDARD

if TYPE_CHECKING:
    from pipecfg.state.cache.cache import Cache
    from pipecfg.state.cache.inputs import Input
    from pipecfg.state.history.recording import Recording


class Store(View):
    """A run's results, which a notebook shows as a list."""

    def __init__(self, results: Mapping[str, Any], secrets: Secrets) -> None:
        super().__init__(results)
        self._secrets = secrets

    def _repr_html_(self) -> str:
        from pipecfg.views.notebook import store_html

        return store_html(self.raw, self._secrets.mask)


class PipelineContext:
    """One pipeline, with its strategies and its results.

    >>> with PipelineContext({"pipeline": [{"use": 20}, "double"]}) as pc:
    ...     _ = pc.register(lambda n: n * 2, name="double")
    ...     pc.execute()["main"]
    40
    """

    def __init__(
        self,
        config: str | Path | Config | Mapping[str, Any],
        *,
        environment: Mapping[str, Any] | None = None,
        engine: EngineName | None = None,
        history: bool | int = False,
        cache: bool | None = False,
    ) -> None:
        """`config` is a path or a mapping. `environment` and `engine` override what the config declares."""
        if engine not in (None, *get_args(EngineName)):
            raise ValueError(f"engine is {' or '.join(map(repr, get_args(EngineName)))}, not {engine!r}")
        self._engine = Engine(engine) if engine else None
        self.history = history  # whether runs are kept; or the id of a queued run, for `execute` to carry out
        self.cache = cache  # whether it covers the standard table steps; with None, even `cache: true` does nothing
        self.run_id: int | None = None  # in history, of the latest run
        self.config = config if isinstance(config, Config) else load(config)
        self.registry = Registry(STANDARD, RESOURCE_TYPES)
        self.secrets = Secrets()
        self.keep = Keep()
        self._overrides = dict(environment or {})
        self._modules = Modules(self.config.folder, list(self.config.modules))
        self._unloaded = dict(self.config.modules)
        self._listeners = Listeners()
        self._provided: dict[str, Factory] = {}
        self._within: tuple[Path, ...] = (
            (Path(config).resolve(),) if isinstance(config, str | Path) else ()
        )  # the configs being run
        self._session = self._new_session()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._session.sources.clear()

    def _repr_html_(self) -> str:
        from pipecfg.views.notebook import context_html

        return context_html(self.config, self.outline, self._session.results, self.secrets.mask)

    @property
    def store(self) -> View:
        """The results of the latest run, by job."""
        return Store(self._session.results, self.secrets)

    @property
    def last_result(self) -> object:
        """That of the last job to finish, as the run keeps it."""
        return self._session.last_result

    @property
    def environment(self) -> View:
        return View(self._session.environment)

    def register(
        self,
        fn: Function,
        name: str | None = None,
        input: str | Literal[False] | None = None,
        columns: Iterable[str] | Mapping[str, str] | None = None,
    ) -> Function:
        """Make a function a strategy, in place of any of that name.

        `input` names the parameter that gets the previous step's output; False means none does.
        `columns` declares the table that it returns, as names or as names with types, so that `check` can follow it.
        """
        strategy = strategy_of(fn, name or _name_of(fn), input)
        self.registry.register(strategy if columns is None else replace(strategy, columns=declared(columns)))
        return fn

    def provide(self, name: str, factory: Factory) -> None:
        """Add a resource. `factory()` gives a context manager, which is entered at first use and left after the run."""
        self._provided[name] = factory

    def hook(self, listener: object) -> None:
        """Have whichever of `before_step`, `after_step` and `on_error` the listener has called with each event."""
        self._listeners.append(listener)

    def strategies(self) -> Registry:
        """The registry, with the functions of the config's modules. Raises `ConfigError` if one cannot be imported."""
        with self._modules.importable():
            self._load_modules()
        return self.registry

    def needed_for(self, job: str, input: object = None) -> list[str]:
        """The jobs that running this one would run, whatever faults they have."""
        self.strategies()
        with self._modules.importable():
            return [each.job.name for each in check(self._new_session(), from_user(input)).needed_for([job])]

    def check(self) -> list[JobOutline]:
        """Raise `ConfigError` with every fault that can be found without running."""
        faults = given_faults(self.config, self.strategies())  # these never stand in the way of a run
        with self._modules.importable():
            return self._checked(self._new_session(), Unknown(), None, found=faults)

    def outline(self) -> list[JobOutline]:
        """As `check`, but input files and environment variables may be absent."""
        with self._modules.importable():
            return self._checked(self._new_session(), Unknown(), None, to_run=False)

    def inputs(self) -> "list[Input]":
        """The code and the files that a run may read, as far as can be told beforehand."""
        from pipecfg.state.cache.inputs import Input, inputs_of

        with self._modules.importable():
            with suppress(ConfigError):
                self._load_modules()
            data = list(inputs_of(self._new_session()))
        return [*data, *(Input(each, self.config.folder, "strategies") for each in self._modules.places())]

    def execute(self, input: object = None, jobs: Iterable[str] | None = None) -> View:
        """Check, then run. Each job's first step gets `input`. With `jobs`, run only these and what they need."""
        return self._execute(from_user(input), jobs)

    async def aexecute(self, input: object = None, jobs: Iterable[str] | None = None) -> View:
        """As `execute`, without blocking the running loop. Async strategies run on that loop."""
        from pipecfg.run.event_loop import beside_the_loop

        store: View = await beside_the_loop(partial(self._execute, from_user(input), jobs))
        return store

    def _execute(self, input: object, jobs: Iterable[str] | None, wait: Wait | None = None) -> View:
        session = self._session = self._new_session(wait)
        if jobs is not None and self.config.flow:
            from pipecfg.check.unrouted import without_flow

            session.config = without_flow(self.config)
        with self._recording(session, input) as recording, self._modules.importable():
            chosen = self._checked(session, input, [jobs] if isinstance(jobs, str) else jobs)
            self._require_engine(session)
            if recording:
                recording.checked(chosen)
            session.pending.cache = session.cache() if session.cache and self.cache else None
            to_run = [each.job for each in chosen if each.job is not self.config.finally_]
            in_use = set(concat(each.uses for each in chosen if each.job is not self.config.finally_))
            programme = Programme(to_run, session.config.flow, in_use, last_uses(chosen))
            Runner(session, programme, self.keep).run(input)
        return self.store

    def _require_engine(self, session: Run) -> None:
        if session.engine or "execution" in self.config.sections:
            from pipecfg.engines import to_install
            from pipecfg.run.settings import choose_engine

            choose_engine(session)
            if advice := to_install(session.pending.engine.name):
                raise ConfigError([self.config.document.fault(None, advice)])

    @contextmanager
    def _recording(self, session: Run, input: object) -> "Iterator[Recording | None]":
        if not self.history:
            yield None
            return
        from pipecfg.state.history.recording import Recording

        with Recording(session, self._overrides, input, None if self.history is True else self.history) as recording:
            self.run_id = recording.id
            yield recording

    def _new_session(self, wait: Wait | None = None) -> Run:
        def from_config(name: str) -> object:
            from pipecfg.run.settings import open_resource

            return open_resource(session, self.config.resources[name])

        environment = Environment(self.config.environment, self._overrides, self.secrets)
        resources = Resources(
            {name: partial(from_config, name) for name in self.config.resources} | self._provided, wait
        )
        session = Run(self.config, self.registry, environment, resources, self._nested, Listeners(self._listeners))
        session.listeners.wait = resources.wait
        session.engine, session.pending.engine = self._engine, self._engine or Engine()
        session.provided = self._provided
        may_cache = self.cache is not None and not guard().confines  # it holds what trusted runs have read
        session.cache = cache(partial(_cache_of, session, bool(self.cache))) if may_cache else None
        return session

    def _nested(self, step: RunningStep, path: Path, environment: Mapping[str, object], input: object) -> object:
        """Check or run another config as a step of this one."""
        if not path.is_file():
            others = (each.name for each in path.parent.glob("*") if guard().shows(each))
            raise NotFound(f"there is no config '{path.name}'", path.name, others)
        if path.resolve() in self._within:
            raise UsageError(f"this is a cycle: {' runs '.join(each.name for each in (*self._within, path))}")
        if not step.pending.dry:
            step.flush()
        with nested(path):
            return self._as_step(step, path, environment, input)

    def _as_step(self, step: RunningStep, path: Path, environment: Mapping[str, object], input: object) -> object:
        child = type(self)(os.path.relpath(path), environment=environment, cache=self.cache)
        child.secrets, child._provided, child._within = self.secrets, self._provided, (*self._within, path.resolve())
        child._engine = step.pending.engine if step.pending.engine != Engine() else self._engine
        child.registry.inherit(self.registry)
        if not step.pending.dry:
            step.sources.clear()
            child.keep = Keep(every_result=False)
            child.hook(SimpleNamespace(after_write=partial(step.session.listeners.emit, "after_write")))
            child.hook(SimpleNamespace(on_cache=partial(step.session.listeners.emit, "on_cache")))
            child.hook(SimpleNamespace(on_emit=partial(step.session.listeners.emit, "on_emit")))
            child._execute(input, None, step.session.resources.wait)
            return child.last_result
        session = child._new_session()
        try:
            with child._modules.importable(), step.session.files.on_behalf_of(step.job) as session.files:
                *_, last = (each for each in child._checked(session, input, None) if each.job.name != FINALLY)
        except ConfigError as error:
            kind = Refused if error.refused else NotFound if error.only_lacks else UsageError
            raise kind(f"{path.name} has faults:\n{error}") from None
        return last.output if not (child.config.has_flow or _may_stop(child.config)) else Unknown(step.spec)

    def _checked(
        self,
        session: Run,
        input: object,
        jobs: Iterable[str] | None,
        *,
        to_run: bool = True,
        found: Iterable[Fault] = (),
    ) -> list[JobOutline]:
        self._load_modules()
        outline, faults = check(session, input), list(found)
        wanted = list(outline.jobs if jobs is None else jobs)
        if outline.jobs:
            faults += self._unknown(wanted, outline.jobs, "there is no job '{}'")
            faults += self._unknown(self._overrides, self.config.environment, "the environment has no '{}' to set")
        chosen = outline.needed_for([*wanted, FINALLY])
        if faults := [*faults, *outline.faults, *concat(each.lacks for each in chosen if to_run)]:
            error = ConfigError(faults)
            error.only_lacks = all(any(fault in each.lacks for each in chosen) for fault in faults)
            raise error
        return chosen

    def _unknown(self, names: Iterable[str], known: Mapping[str, object], message: str) -> list[Fault]:
        mistakes = (UsageError(message.format(name), name, known) for name in names if name not in known)
        return [self.config.document.fault(None, str(mistake)) for mistake in mistakes]

    def _load_modules(self) -> None:
        faults = []
        for module, line in list(self._unloaded.items()):
            try:
                for name, function in self._modules.functions(module).items():
                    self.registry.offer(strategy_of(function, name), Path(module).name.removesuffix(".py"))
                del self._unloaded[module]
            except UsageError as mistake:
                fault = self.config.document.fault(line, str(mistake))
                faults.append(replace(fault, refused=isinstance(mistake, Refused)))
        if faults:  # its strategies would all be unknown
            raise ConfigError([*self.config.faults, *faults])


def _cache_of(session: Run, every_table: bool) -> "Cache":
    from pipecfg.state.cache.cache import Cache

    return Cache(session, every_table=every_table)


def _may_stop(config: Config) -> bool:
    return any(step.name == "stop" for job in config.jobs for step in job.steps)


def _name_of(function: Callable[..., Any]) -> str:
    if not callable(function):
        raise TypeError(f"a strategy is a callable, not {type(function).__name__}")
    named = getattr(function, "func", function)  # a functools.partial
    return str(getattr(named, "__name__", type(named).__name__))
