"""`PipelineContext`: loads a config, and puts the checker and the runner to work on it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

from toolz import concat

from pipecfg.check.checker import check
from pipecfg.check.given import given_faults
from pipecfg.check.outline import JobOutline, last_uses
from pipecfg.errors import ConfigError, Fault, Mistake
from pipecfg.protocols import Function
from pipecfg.run.declared import declared
from pipecfg.run.events import Listeners
from pipecfg.run.modules import Modules
from pipecfg.run.registry import Registry
from pipecfg.run.runner import Keep, Runner
from pipecfg.run.scope import Environment, Unknown
from pipecfg.run.secrets import Secrets
from pipecfg.run.session import Session
from pipecfg.run.strategy import strategy_of
from pipecfg.run.values import View, taken
from pipecfg.spec.load import load
from pipecfg.spec.model import Config
from pipecfg.strategies import STANDARD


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
        self, config: str | Path | Config | Mapping[str, Any], *, environment: Mapping[str, Any] | None = None
    ) -> None:
        """`config` is a path or a mapping. `environment` overrides values that the config declares."""
        self.config = config if isinstance(config, Config) else load(config)
        self.registry = Registry(STANDARD)
        self.secrets = Secrets()
        self.keep = Keep()
        self._overrides = dict(environment or {})
        self._modules = Modules(self.config.folder, list(self.config.modules))
        self._unloaded = dict(self.config.modules)
        self._listeners = Listeners()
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
            return [each.job.name for each in check(self._new_session(), taken(input)).needed_for([job])]

    def check(self) -> list[JobOutline]:
        """Raise `ConfigError` with every fault that can be found without running."""
        faults = given_faults(self.config, self.strategies())  # these never stand in the way of a run
        with self._modules.importable():
            return self._checked(self._new_session(), Unknown(), None, found=faults)

    def outline(self) -> list[JobOutline]:
        """As `check`, but input files and environment variables may be absent."""
        with self._modules.importable():
            return self._checked(self._new_session(), Unknown(), None, to_run=False)

    def execute(self, input: object = None, jobs: Iterable[str] | None = None) -> View:
        """Check, then run. Each job's first step gets `input`. With `jobs`, run only these and what they need."""
        session, input = self._new_session(), taken(input)
        self._session = session
        with self._modules.importable():
            chosen = self._checked(session, input, [jobs] if isinstance(jobs, str) else jobs)
            in_use = set(concat(each.uses for each in chosen))
            Runner(session, self.keep).run([each.job for each in chosen], input, last_uses(chosen), in_use)
        return self.store

    def _new_session(self) -> Session:
        environment = Environment(self.config.environment, self._overrides, self.secrets)
        return Session(self.config, self.registry, environment, self._listeners)

    def _checked(
        self,
        session: Session,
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
        chosen = outline.needed_for(wanted)
        if faults := [*faults, *outline.faults, *concat(each.lacks for each in chosen if to_run)]:
            raise ConfigError(faults)
        return chosen

    def _unknown(self, names: Iterable[str], known: Mapping[str, object], message: str) -> list[Fault]:
        mistakes = (Mistake(message.format(name), name, known) for name in names if name not in known)
        return [self.config.document.fault(None, str(mistake)) for mistake in mistakes]

    def _load_modules(self) -> None:
        faults = []
        for module, line in list(self._unloaded.items()):
            try:
                for name, function in self._modules.functions(module).items():
                    self.registry.offer(strategy_of(function, name))
                del self._unloaded[module]
            except Mistake as mistake:
                faults.append(self.config.document.fault(line, str(mistake)))
        if faults:  # its strategies would all be unknown
            raise ConfigError([*self.config.faults, *faults])


def _name_of(function: Callable[..., Any]) -> str:
    if not callable(function):
        raise TypeError(f"a strategy is a callable, not {type(function).__name__}")
    named = getattr(function, "func", function)  # a functools.partial
    return str(getattr(named, "__name__", type(named).__name__))
