"""Another config as a step: checked with the outer one, and compiled again with its real input when the step runs."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from pipecfg.bind.scope import Unknown
from pipecfg.check.compiler import compile_pipeline
from pipecfg.check.dependencies import Dependencies
from pipecfg.errors import ConfigError, NotFound, Refused, UsageError
from pipecfg.protocols import EngineSettings
from pipecfg.run.runner import Keep, Runner
from pipecfg.run.setup import new_run
from pipecfg.run.state import Run
from pipecfg.run.step_context import RunningStep
from pipecfg.security.confinement import guard, guard_nested
from pipecfg.spec.load import load

_PASSED_ON = ("after_write", "on_cache", "on_emit")  # to the outer run's listeners, which see no inner step


def run_subpipeline(step: RunningStep, path: Path, environment: Mapping[str, object], input: object) -> object:
    if not path.is_file():
        others = (each.name for each in path.parent.glob("*") if guard().may_reveal(each))
        raise NotFound(f"there is no config '{path.name}'", path.name, others)
    outer = step.run
    if path.resolve() in outer.files:
        raise UsageError(f"this is a cycle: {' runs '.join(each.name for each in (*outer.files, path))}")
    config = load(os.path.relpath(path))
    engine = step.pending.engine if step.pending.engine != EngineSettings() else outer.host.engine
    with guard_nested(path, config):
        run = new_run(config, replace(outer.host, engine=engine), environment, outer.resources.wait)
        run.files, run.outer_job = (*outer.files, path.resolve()), outer.outer_job or step.job
        run.environment.identify(outer.environment.identity)
        with run.modules.importable():
            return _check(run, step, input) if step.checking else _execute(run, step, input)


def _check(run: Run, step: RunningStep, input: object) -> object:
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
    may_end_anywhere = pipeline.follows_flow or any(each.strategy.traits.ends_run for each in pipeline.steps())
    return Unknown(step.spec) if may_end_anywhere else list(pipeline.jobs.values())[-1].output


def _execute(run: Run, step: RunningStep, input: object) -> object:
    outer = step.run
    # Tables and errors cross between the two runs, so they count their calls and their replans together.
    run.store.next_number, run.pending.schema_changes = outer.store.next_number, outer.pending.schema_changes
    run.listeners.append(SimpleNamespace(**{name: partial(outer.listeners.emit, name) for name in _PASSED_ON}))
    run.listeners.append(SimpleNamespace(after_step=partial(outer.listeners.emit, "after_inner_step")))
    pipeline = compile_pipeline(run, input)
    pipeline.raise_faults(*pipeline.missing)
    if outer.journal:
        run.path = (outer.journal.key_of(step.call),)
        outer.journal.attach(run, pipeline, step.call)
    Runner(run, pipeline, Keep(every_result=False), muted=step.call.muted).execute(input)
    return run.store.last_result
