"""Binds a config's steps, then goes through them as the runner will, but calls only the lazy strategies.

So the columns at each step come from the very code that will compute them. Whatever depends on rows or on the user's
functions is `Unknown`, and nothing unknown is ever a fault.
"""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

from pipecfg.bind.pipeline import CompiledPipeline, bind_job
from pipecfg.bind.scope import Names, Unknown
from pipecfg.bind.signature import strategy_of
from pipecfg.check.dry_run import Dependencies
from pipecfg.check.walk import Walker, undefined_names, unsafe_deletions
from pipecfg.databases.reach import Tables
from pipecfg.errors import ConfigError, Fault, NotFound, Refused, UsageError
from pipecfg.protocols import EngineSettings, UnknownUntilRun
from pipecfg.run.resources import Resources
from pipecfg.run.runner import Keep, Runner, new_run
from pipecfg.run.state import Reachability, Run, RunningStep, StepCall
from pipecfg.run.store import Store
from pipecfg.run.threads import Limit
from pipecfg.security.confinement import guard, guard_nested
from pipecfg.spec.load import load
from pipecfg.spec.model import StepSpec
from pipecfg.spec.templates import placeholders
from pipecfg.tables.pending import DryWork

_PASSED_ON = ("after_write", "on_cache", "on_emit")  # to the outer run's listeners, which see no inner step


def compile_pipeline(
    run: Run, input: object, *, with_flow: bool = True, dependencies: Dependencies | None = None
) -> CompiledPipeline:
    """Return the run's pipeline with its faults. Raises `ConfigError` only if a module cannot be imported.

    Without `with_flow`, the jobs of a flow are put in an order in which any of them can be run alone.
    """
    load_modules(run)
    dry = replace(run, pending=DryWork(run.pending.engine), store=Store(), resources=Resources({}))
    dry.resources.factories = {name: partial(_dry_resource, dry, name) for name in run.resources}
    compiler = _Compiler(dry, dependencies or Dependencies(Tables(may_ask=run.host.keeps_state)))
    run.steps = dry.steps = compiler.pipeline.steps
    if fault := compiler.step_read_as_job():
        compiler.pipeline.faults = [fault]  # all others would follow from it
    else:
        compiler.check_jobs(compiler.check_settings(), input, with_flow=with_flow)
        compiler.pipeline.faults += unsafe_deletions(compiler.pipeline)
        if compiler.pipeline.incremental_steps:
            from pipecfg.check.batches import batch_faults

            compiler.pipeline.faults += batch_faults(compiler.pipeline)
    run.pending.engine, run.pending.memory = dry.pending.engine, dry.pending.memory
    run.job_order = list(compiler.pipeline.jobs)
    _apply_job_settings(run, compiler.pipeline)
    return compiler.pipeline


def _apply_job_settings(run: Run, pipeline: CompiledPipeline) -> None:
    """The program's settings overrule the config's. One that runs as a step has the outer run's to start from."""
    host, options = run.host, pipeline.options
    if not host.keeps_state:  # a test takes its steps in order, up to the first failure
        return
    parallel, keep_going = (None, None) if run.outer_job else (host.parallel, host.keep_going)
    if (parallel := parallel or cast(int | None, options.get("parallel"))) and not host.substitute:
        run.limit = Limit(parallel, run.limit)
    settings = keep_going, options.get("keep_going"), run.keeps_going
    run.keeps_going = bool(next(setting for setting in settings if setting is not None))
    pipeline.keeps_going = run.keeps_going and len(pipeline.jobs) > 1 and not run.config.flow


def load_modules(run: Run) -> None:
    """Add the functions of the config's modules to the registry. Call it while they are importable."""
    faults = []
    for module, line in run.config.modules.items():
        try:
            strategies = [strategy_of(function, name) for name, function in run.modules.functions(module).items()]
            run.registry.add_module(Path(module).name.removesuffix(".py"), strategies)
        except UsageError as error:
            faults.append(replace(run.config.document.fault(line, str(error)), refused=isinstance(error, Refused)))
    if faults:  # checking would only add that each of their strategies is unknown
        raise ConfigError([*run.config.faults, *faults])


def _dry_resource(run: Run, name: str) -> object:
    """Open a resource whose type is lazy, so that steps can be checked against it. Any other is not known yet."""
    from pipecfg.run.settings import bind_resource

    try:
        spec = None if name in run.host.resources else run.config.resources.get(name)
        if spec and run.registry.resource_type(spec.name).traits.lazy:
            return bind_resource(run, spec)()
    except NotFound:
        raise
    except UsageError:  # reported once, where it is declared
        pass
    raise UnknownUntilRun


class _Compiler:
    def __init__(self, run: Run, dependencies: Dependencies) -> None:
        self.run, self.config = run, run.config
        self.pipeline = CompiledPipeline(run.config, list(run.config.faults))
        self.walker = Walker(run, self.pipeline, dependencies)

    def step_read_as_job(self) -> Fault | None:
        """Return a fault if the first entry is a step such as `- select: [a, b]`, which reads as a job."""
        first, registry = self.config.jobs[0] if self.config.jobs else None, self.run.registry
        if not first or any(step.name in registry for step in first.steps) or first.name not in registry:
            return None
        argument = next((parameter.name for parameter in registry[first.name].argument_parameters), "input")
        message = (
            f"a first entry with a list is a job, so this is a job named '{first.name}' with no known step. "
            f"If it is a step, write it as {first.name}: {{{argument}: […]}}, or put the steps under a job's name"
        )
        return self.config.document_of(first).fault(first.line, message)

    def check_settings(self) -> Mapping[str, object]:
        """Check the environment, the settings and the resources. Return the default options of plain functions."""
        run, config, environment = self.run, self.config, self.run.environment
        scope, anywhere = environment.scope({}), StepSpec("environment", "environment", None, None)
        for name in environment.undeclared if config.jobs else ():
            error = UsageError(f"the environment has no '{name}' to set", name, environment.paths())
            self.pipeline.faults.append(config.document.fault(None, str(error)))
        self.pipeline.faults += (config.document.fault(None, str(error)) for error in environment.unreadable)
        for name, value in environment.declared.items():
            self._check_value(anywhere, value, scope, partial(environment.__getitem__, name))
        if not config.sections and not config.resources:
            return {}
        from pipecfg.run.settings import apply_execution, bind_resource, default_options

        settings = {
            name: self._check_value(spec, spec.shorthand, scope, partial(read, run))
            for name, read in {"execution": apply_execution, "error_handling": default_options}.items()
            if (spec := config.sections.get(name))
        }
        for spec in config.resources.values():
            self._check_value(spec, dict(spec.arguments), scope, partial(bind_resource, run, spec))
        self.pipeline.options = settings.get("execution") or {}
        return settings.get("error_handling") or {}

    def check_jobs(self, defaults: Mapping[str, object], input: object, *, with_flow: bool) -> None:
        """Bind the jobs, put them in running order, and check each. `defaults` are plain functions' options."""
        config, pipeline, registry = self.config, self.pipeline, self.run.registry
        pipeline.jobs = {job.name: bind_job(job, registry, defaults, config) for job in config.jobs}
        if config.flow and with_flow:
            self._check_flow(input)
        elif config.has_flow and not config.flow:  # the flow has a fault
            self._check_unreached(pipeline.jobs)
        else:
            if config.flow:
                from pipecfg.check.order import without_flow

                pipeline.jobs = without_flow(pipeline.jobs, config.flow)
            elif len(pipeline.jobs) > 1:
                self._put_in_order()
            for job in pipeline.jobs.values():
                self.walker.check_job(job, self.run.store.results[job.input_from] if job.input_from else input)
        if config.finally_:
            pipeline.finally_ = bind_job(config.finally_, registry, {}, config)
            with self.run.environment.after_run(Unknown(), Unknown()):
                self.walker.check_job(pipeline.finally_, input, Reachability.MAY_FAIL)

    def _put_in_order(self) -> None:
        from pipecfg.check.order import Cycle, in_running_order

        try:
            self.pipeline.jobs = in_running_order(self.pipeline.jobs, self.run, self.walker.dependencies.tables)
        except Cycle as cycle:
            self.pipeline.faults.append(self.walker.fault(self.pipeline.jobs[cycle.job].spec, cycle))
            self._assume_results(self.pipeline.jobs)

    def _check_flow(self, input: object) -> None:
        from pipecfg.check.order import Routes

        flow = self.config.flow
        assert flow
        routes, jobs, results = Routes(flow), self.pipeline.jobs, self.run.store.results
        self.pipeline.follows_flow = True
        self.pipeline.faults += routes.faults(self.config)
        certain, order = routes.certain(), routes.order()
        for name in order:
            self._assume_results(before := routes.before(name))
            source, job = routes.only_source(name), jobs[name]
            previous = results[source] if source else Unknown() if before else input
            self.walker.dependencies.runs_after(job, [jobs[earlier] for earlier in before])
            job.results_from.update(filter(None, [source]))
            if name in before:
                self.walker.dependencies.runs_in_loop(job)
            self.walker.check_job(job, previous, Reachability.CERTAIN if name in certain else Reachability.MAY_FAIL)
            if name in before:  # in a loop, each round may give another value
                results[name] = Unknown(job.spec)
            scope = StepCall(self.run, job, results[name]).scope
            for path in flow.paths_from(name):
                self._check_value(StepSpec("flow", name, path.line, path.line), path.value, scope, lambda: None)
        self._check_unreached(unreached := [name for name in jobs if name not in order])
        self.pipeline.jobs = {name: jobs[name] for name in (*order, *unreached)}

    def _check_unreached(self, names: Iterable[str]) -> None:
        """Check jobs that have no place in the flow, as if any other might have run before them."""
        for name in names:
            self._assume_results(self.pipeline.jobs)
            self.walker.check_job(self.pipeline.jobs[name], Unknown(), Reachability.MAY_FAIL)

    def _assume_results(self, names: Iterable[str]) -> None:
        """Let the results of these jobs be named, even of those that a loop reaches later."""
        for job in map(self.pipeline.jobs.__getitem__, names):
            for name in job.result_names:
                self.run.store.results.setdefault(name, Unknown(job.spec))

    def _check_value(self, spec: StepSpec, value: object, scope: Names, evaluate: Callable[[], object]) -> Any:
        """Report the faults of a value outside the jobs. Return what `evaluate` gives, or None if that fails."""
        errors = [
            error for placeholder in placeholders(value) for error in undefined_names(placeholder, scope, self.pipeline)
        ]
        result = None
        try:
            result = evaluate()
        except UnknownUntilRun:
            pass
        except UsageError as error:
            needed_only_if_used = isinstance(error, NotFound) and spec.name not in self.config.sections
            errors = errors or ([] if needed_only_if_used else [error])
        self.pipeline.faults += (self.walker.fault(spec, error) for error in errors)
        return result


def run_subpipeline(step: RunningStep, path: Path, environment: Mapping[str, object], input: object) -> object:
    from pipecfg.storage.files import FilesInUse

    if not path.is_file():
        others = (sibling.name for sibling in path.parent.glob("*") if guard().may_reveal(sibling))
        raise NotFound(f"there is no config '{path.name}'", path.name, others)
    outer = step.run
    if path.resolve() in outer.files:
        raise UsageError(f"this is a cycle: {' runs '.join(file.name for file in (*outer.files, path))}")
    config = (outer.host.load_config or load)(os.path.relpath(path))
    engine = step.pending.engine if step.pending.engine != EngineSettings() else outer.host.engine
    with guard_nested(path, config):
        run = new_run(config, replace(outer.host, engine=engine), environment, outer.resources.wait)
        run.files, run.outer_job = (*outer.files, path.resolve()), outer.outer_job or step.job
        run.shared[FilesInUse] = step.shared(FilesInUse)  # it may replace a file that the outer run has yet to read
        run.limit, run.keeps_going = outer.limit, outer.keeps_going
        run.environment.identify(outer.environment.identity)
        with run.modules.importable():
            return _check_nested(run, step, input) if step.checking else _run_nested(run, step, input)


def _check_nested(run: Run, step: RunningStep, input: object) -> object:
    dependencies: Dependencies = step.run.shared[Dependencies]
    name = Path(run.config.document.file).name
    try:
        with dependencies.nested():
            pipeline = compile_pipeline(run, input, dependencies=dependencies)
    except ConfigError as error:
        raise (Refused if error.refused else UsageError)(f"{name} has faults:\n{error}") from None
    step.bound.nested.append(pipeline)
    if pipeline.faults or pipeline.missing:
        faults = ConfigError([*pipeline.faults, *pipeline.missing])
        kind = Refused if faults.refused else UsageError if pipeline.faults else NotFound
        raise kind(f"{name} has faults:\n{faults}")
    if pipeline.incremental_steps:
        return None
    may_end_anywhere = pipeline.follows_flow or any(
        inner_step.strategy.traits.ends_run for inner_step in pipeline.steps()
    )
    return Unknown(step.spec) if may_end_anywhere else list(pipeline.jobs.values())[-1].output


def _run_nested(run: Run, step: RunningStep, input: object) -> object:
    outer = step.run
    # Tables and errors cross between the two runs, so they count their calls together.
    run.store.next_number = outer.store.next_number
    run.listeners.append(SimpleNamespace(**{name: partial(outer.listeners.emit, name) for name in _PASSED_ON}))
    run.listeners.append(SimpleNamespace(after_step=partial(outer.listeners.emit, "after_inner_step")))
    pipeline = compile_pipeline(run, input)
    pipeline.raise_faults(*pipeline.missing_for_run)

    def execute(run: Run, pipeline: CompiledPipeline, input: object) -> None:
        Runner(run, pipeline, Keep(every_result=False), muted=step.call.muted).execute(input)

    if pipeline.incremental_steps:
        if outer.loads and outer.loads.is_within_target:
            raise UsageError("a config with 'incremental' cannot come after another load's rows; give it its own job")
        if run.host.keeps_state and run.host.run_load:
            selected = replace(pipeline, muted=set(pipeline.jobs)) if step.call.muted else pipeline
            run.host.run_load(run, pipeline, selected, input, execute)
        else:
            execute(run, pipeline, input)
        return None  # its marks have moved, so a step that failed on the new rows would never get them again
    if outer.journal:
        run.path = (outer.journal.key_of(step.call),)
        outer.journal.attach(run, pipeline, step.call)
    run.loads = outer.loads if outer.loads and outer.loads.is_within_target else None
    execute(run, pipeline, input)
    return run.store.last_result
