"""`PipelineContext`: loads a config, compiles it, and runs it."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from textwrap import dedent
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

from pipecfg.bind.pipeline import CompiledPipeline, Selection, retried_steps
from pipecfg.bind.registry import Registry
from pipecfg.bind.scope import RunIdentity, Unknown
from pipecfg.bind.signature import parse_declared, strategy_of
from pipecfg.bind.tracebacks import shortened
from pipecfg.bind.user_modules import UserModules
from pipecfg.bind.values import View, from_user
from pipecfg.check.compiler import compile_pipeline, load_modules
from pipecfg.errors import PipelineError
from pipecfg.protocols import EngineName, EngineSettings, Function, Table
from pipecfg.run.resources import Factory, Wait
from pipecfg.run.runner import Keep, Runner, new_run
from pipecfg.run.state import Cache, Host, Run
from pipecfg.run.threads import MAX_PARALLEL
from pipecfg.security.confinement import guard
from pipecfg.security.redaction import Secrets
from pipecfg.spec.document import read_text
from pipecfg.spec.load import load, load_text
from pipecfg.spec.model import Config

if TYPE_CHECKING:
    from pipecfg.preview.diff import Diff
    from pipecfg.preview.trace import Trace
    from pipecfg.state.attempts import Attempts
    from pipecfg.state.history.recorder import RunRecorder


Jobs = Iterable[str] | None
Resume = bool | Literal["repeat"]
Prepared = tuple[Run, CompiledPipeline]


class Results(View):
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
        cache: bool = False,
        parallel: int | None = None,
        keep_going: bool | None = None,
    ) -> None:
        """`config` is a path, YAML text or a mapping.

        `environment`, `engine`, `parallel` and `keep_going` override what it declares.
        """
        if parallel is not None and not (isinstance(parallel, int) and 1 <= parallel <= MAX_PARALLEL):
            raise ValueError(f"parallel is a whole number from 1 to {MAX_PARALLEL:,}, not {parallel!r}")
        if engine not in (None, *get_args(EngineName)):
            raise ValueError(f"engine is {' or '.join(map(repr, get_args(EngineName)))}, not {engine!r}")
        if isinstance(config, str) and _is_yaml(config):
            config = load_text(dedent(config), "<config>", Path.cwd())
        self.config = self._loaded = config if isinstance(config, Config) else load(config)
        path = Path(config).expanduser().absolute() if isinstance(config, str | Path) else None
        self.reloads_from = path if path and path.is_file() else None  # a pipe can be read only once
        self.host = Host(run_pipeline=_run_subpipeline, new_cache=_new_cache, cache_tables=cache)
        self.host.engine = EngineSettings(engine) if engine else None
        self.host.parallel, self.host.keep_going = parallel, keep_going
        self.history = bool(history)
        self.keep = Keep()
        self._queued_id = None if isinstance(history, bool) else history  # of a run in history, to carry out
        self.run_id: int | None = None  # in history, of the latest run
        self._files = (Path(config).resolve(),) if isinstance(config, str | Path) else ()
        self._has_been_used = False
        self._overrides = dict(environment or {})
        self._listeners: list[object] = []
        self._unused_modules: list[UserModules] = []  # what a check has imported, for the next run to take over
        self._starts_with: Run | None = None  # whose id and times its runs take
        self._latest = self._new_run()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._unused_modules.clear()

    def _repr_html_(self) -> str:
        from pipecfg.views.notebook import context_html

        return context_html(self.outline, self._latest.store.results, self.secrets.mask)

    @property
    def store(self) -> View:
        """The results of the latest run, by job."""
        return Results(self._latest.store.results, self.secrets)

    @property
    def last_result(self) -> object:
        """The last finished job's result, not converted to pandas."""
        return self._latest.store.last_result

    @property
    def rejected(self) -> list[Table]:
        """The tables that the latest run has set aside, without those of attempts that failed."""
        return [entry.table for entry in self._latest.store.rejected]

    @property
    def environment(self) -> View:
        return View(self._latest.environment)

    @property
    def secrets(self) -> Secrets:
        return self.host.secrets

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
        declared = None if columns is None else parse_declared(columns)
        self.host.strategies[strategy.name] = replace(strategy, columns=declared or strategy.columns)
        return fn

    def provide(self, name: str, factory: Factory) -> None:
        """Add a resource. `factory()` gives a context manager, which is entered at first use and left after the run."""
        self.host.resources[name] = factory

    def hook(self, listener: object) -> None:
        """Have whichever of `before_step`, `after_step` and `on_error` the listener has called with each event."""
        self._listeners.append(listener)

    def execute(self, input: object = None, jobs: Jobs = None, *, only: Jobs = None, resume: Resume = False) -> View:
        """Check, then run. Each job's first step gets `input`.

        With `jobs`, run these and those that they depend on. With `only`, have the effects of these jobs alone.
        A name that ends in `+` adds the jobs downstream.
        With `resume`, finish the last failed run; "repeat" also makes the calls again whose outcome is in doubt.
        """
        __tracebackhide__ = True
        try:
            return self._execute(from_user(input), _selection(jobs, only), resume)
        except PipelineError as error:
            raise shortened(error)  # noqa: B904 - it is the same error

    async def aexecute(
        self, input: object = None, jobs: Jobs = None, *, only: Jobs = None, resume: Resume = False
    ) -> View:
        """As `execute`, without blocking the running loop. Async strategies run on that loop."""
        from pipecfg.run.event_loop import run_on_thread

        __tracebackhide__ = True
        try:
            store: View = await run_on_thread(partial(self._execute, from_user(input), _selection(jobs, only), resume))
        except PipelineError as error:
            raise shortened(error)  # noqa: B904 - it is the same error
        return store

    def trace(
        self,
        input: object = None,
        jobs: Jobs = None,
        *,
        where: str | None = None,
        line: int | None = None,
        limit: int | None = 20,
    ) -> "Trace":
        """Count the rows after each step, and those for which `where` is true. Only your own functions have effects.

        With `line`, also give the first `limit` rows after that step.
        """
        from pipecfg.preview.runs import trace

        self._reload()
        return trace(self.config, self.host, partial(self._rehearse, self._new_run(), input), jobs, where, line, limit)

    def diff(
        self, input: object = None, jobs: Jobs = None, *, base: str | Path | None = None, key: str | Iterable[str] = ()
    ) -> "Diff":
        """Tell what a run would change in each target. Only your own functions have effects.

        `base` is another config or a git revision, whose run is compared with this one's. `key` pairs the rows.
        """
        from pipecfg.preview.runs import diff

        self._reload()
        names = [key] if isinstance(key, str) else list(key)
        return diff(self.config, self.host, partial(self._rehearse, self._new_run(), input), jobs, base, names)

    def _rehearse(
        self, start: Run, input: object, config: Config, host: Host, keep: Keep, listeners: Iterable[object], jobs: Jobs
    ) -> Run:
        """Run this config or another version of it, without this context's hooks and history."""
        known = self.config.environment.keys() - config.environment.keys()  # to this version alone
        overrides = {name: value for name, value in self._overrides.items() if name.partition(".")[0] not in known}
        with PipelineContext(config, environment=overrides) as pc:
            pc.host, pc.keep, pc._listeners, pc._files, pc._starts_with = (
                host,
                keep,
                list(listeners),
                self._files,
                start,
            )
            pc.execute(input, jobs)
        return pc._latest

    def check(self) -> CompiledPipeline:
        """Raise `ConfigError` with every fault that can be found without running."""
        pipeline = self.compile(with_tests=True)
        pipeline.raise_faults(*pipeline.missing)
        return pipeline

    def outline(self) -> CompiledPipeline:
        """As `check`, but input files and environment variables may be absent."""
        pipeline = self.compile()
        pipeline.raise_faults()
        return pipeline

    def compile(self, input: object = Unknown(), *, with_tests: bool = False) -> CompiledPipeline:
        """Return the pipeline with its faults. Raises `ConfigError` only if a module cannot be imported."""
        with self.inspection() as run:
            pipeline = compile_pipeline(run, from_user(input))
            if with_tests and self.config.tests:
                from pipecfg.check.given import given_faults

                pipeline.faults += given_faults(run)
        return pipeline

    def strategies(self) -> Registry:
        """Return the registry, with the functions of the config's modules."""
        with self.inspection() as run:
            load_modules(run)
        return run.registry

    @contextmanager
    def inspection(self) -> Iterator[Run]:
        """Give a run that is only looked at, with its modules importable."""
        self._reload()
        run = self._new_run()
        try:
            with run.modules.importable():
                yield run
        finally:
            self._unused_modules = [run.modules]

    def _execute(self, input: object, selection: Selection, resume: Resume, wait: Wait | None = None) -> View:
        self._reload()
        self.host.run_load = partial(_run_load, resume=resume)
        first = self._latest = self._new_run(wait)
        runs: list[Run] = []

        def results() -> Mapping[str, object]:
            return (runs or [first])[-1].store.results

        with self._recorder(first, input) as recorder, first.modules.importable(results):
            listeners = list(first.listeners)
            if recorder and recorder.id:
                first.environment.identify(first.environment.identity._replace(id=recorder.id))

            def prepare(input: object, selection: Selection, failed: RunIdentity | None = None) -> Prepared:
                run = new_run(first.config, self.host, self._overrides, wait, first.modules) if failed else first
                if failed:
                    run.files, run.listeners[:] = first.files, listeners
                    run.environment.identify(failed)
                return run, compile_pipeline(run, input, with_flow=selection.jobs is None)

            def execute(run: Run, pipeline: CompiledPipeline, input: object) -> None:
                runs.append(run)
                self._latest = run
                if recorder:
                    recorder.add_dependencies(pipeline)
                Runner(run, pipeline, self.keep).execute(input)

            attempts = partial(_attempts, first, prepare, execute)
            has_loads = any("incremental" in step.options for job in first.config.jobs for step in job.steps)
            if resume and not has_loads:
                attempts().resume(input, selection, repeat=resume == "repeat")
                return Results(results(), self.secrets)
            whole = prepare(input, selection)[1]
            if has_loads and selection.jobs is not None and not whole.faults:
                from pipecfg.state.marks.routes import link_staging

                link_staging(whole)
            pipeline = whole.select(selection)
            pipeline.raise_faults(*pipeline.missing_for_run)
            is_recorded = self.host.keeps_state and self.history and self._queued_id is None and first.files
            if self.host.keeps_state and pipeline.incremental_steps:
                attempts().load(first, whole, pipeline, input, resume, selection if is_recorded else None)
            elif resume:
                attempts().resume(input, selection, repeat=resume == "repeat")
            elif is_recorded:
                attempts().start(first, whole, selection, input)
            elif self.host.keeps_state and any(retried_steps(pipeline)):
                attempts().start_unrecorded(first, whole, pipeline, input)
            else:
                execute(first, pipeline, input)
        return Results(results(), self.secrets)

    def _reload(self) -> None:
        """Load the config's files again if they may have changed, unless the program has replaced the config."""
        if (path := self.reloads_from) and self.config is self._loaded:
            text, document = read_text(path), self.config.document
            if text.split("\n") != document.lines or (self.config.includes and self._has_been_used):
                self.config = self._loaded = load_text(text, document.file, path.parent)
        self._has_been_used = True

    def _new_run(self, wait: Wait | None = None) -> Run:
        unused, self._unused_modules = self._unused_modules, []
        modules = next((imported for imported in unused if imported.is_current()), None)
        run = new_run(self.config, self.host, self._overrides, wait, modules)
        run.files = self._files
        if start := self._starts_with:
            run.started = start.started
            run.environment.identify(start.environment.identity)
        run.listeners += self._listeners
        return run

    def _recorder(self, run: Run, input: object) -> "AbstractContextManager[RunRecorder | None]":
        if not self.history:
            return nullcontext()
        from pipecfg.state.history.recorder import RunRecorder

        return RunRecorder(run, self._overrides, input, self._queued_id, on_start=partial(setattr, self, "run_id"))


def _selection(jobs: Jobs, only: Jobs) -> Selection:
    if jobs is not None and only is not None:
        raise ValueError("give either jobs or only")
    names = jobs if only is None else only
    return Selection(None if names is None else (names,) if isinstance(names, str) else tuple(names), only is not None)


def _attempts(run: Run, *functions: Any) -> "Attempts":
    from pipecfg.state.attempts import Attempts

    return Attempts(run.config, run.environment.overrides, *functions)


def _run_load(
    run: Run, whole: CompiledPipeline, selected: CompiledPipeline, input: object, execute: Any, *, resume: Resume
) -> None:
    _attempts(run, None, execute).load(run, whole, selected, input, resume)


def _is_yaml(text: str) -> bool:
    return "\n" in text or (": " in text and not text.endswith((".yaml", ".yml")) and not os.path.exists(text))


def _run_subpipeline(*arguments: Any) -> object:
    from pipecfg.check.compiler import run_subpipeline

    return run_subpipeline(*arguments)


def _new_cache(run: Run) -> Cache | None:
    from pipecfg.state.cache import steps

    return None if guard().confines else steps.Cache(run)  # it holds what trusted runs have read


def _name_of(function: Callable[..., Any]) -> str:
    if not callable(function):
        raise TypeError(f"a strategy is a callable, not {type(function).__name__}")
    named = getattr(function, "func", function)  # a functools.partial
    return str(getattr(named, "__name__", type(named).__name__))
