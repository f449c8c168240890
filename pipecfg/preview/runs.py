"""Runs a pipeline as a rehearsal, for `PipelineContext.trace` and `PipelineContext.diff`."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from pipecfg.errors import ConfigError, StepError, UsageError
from pipecfg.expressions.functions import stopped_clock
from pipecfg.preview.diff import Diff, Differ
from pipecfg.preview.rehearsal import Rehearsal
from pipecfg.preview.targets import keys_before
from pipecfg.preview.trace import Trace, Tracer
from pipecfg.preview.versions import Version
from pipecfg.run.runner import Keep
from pipecfg.run.state import Host, Run
from pipecfg.spec.model import Config

Jobs = Iterable[str] | None
Execute = Callable[[Config, Host, Keep, Sequence[object], Jobs], Run]  # the sequence has the listeners
_KEEP_NOTHING = Keep(every_result=False, rows_of_last=0)


def trace(
    config: Config, host: Host, execute: Execute, jobs: Jobs, where: str | None, line: int | None, limit: int | None
) -> Trace:
    """A failure is raised with the steps before it as its `trace`."""
    tracer = Tracer(config, where, line, limit)
    if tracer.step and jobs is None and not config.flow and any(job.name == tracer.step.job for job in config.jobs):
        jobs = [tracer.step.job]
    with _scratch() as scratch:
        rehearsal = Rehearsal(scratch, makes_all=False)
        try:
            execute(config, _for(rehearsal, host), _KEEP_NOTHING, [rehearsal, tracer], jobs)
        except StepError as error:
            error.trace = tracer.result(rehearsal, host.secrets, error.spec)
            raise
    return tracer.result(rehearsal, host.secrets)


def diff(config: Config, host: Host, execute: Execute, jobs: Jobs, base: str | Path | None, key: Sequence[str]) -> Diff:
    jobs = jobs if jobs is None or isinstance(jobs, str) else list(jobs)
    clock = nullcontext() if base is None or config.flow else stopped_clock({})  # a flow may wait for a time
    with _scratch() as scratch, _scratch() as other, _scratch() as code, clock:
        version, replies = (None, None) if base is None else (Version(config, base, code), dict[str, object]())
        after, differ = Rehearsal(scratch, makes_all=True, replies=replies), Differ(key, host.secrets)
        before = Rehearsal(other, makes_all=True, replies=replies) if version else None
        try:
            run = execute(config, _for(after, host), _KEEP_NOTHING, [after], jobs)
        except StepError:
            for effect in after.left_out:  # which may be why it has failed
                logging.getLogger("pipecfg").warning(str(effect))
            raise
        if version and before:
            base_host = replace(_for(before, host), load_config=version.load_nested)
            base_run = execute(version.config, base_host, _KEEP_NOTHING, [before], jobs)
            steps = [step for step in run.steps() if step.spec.job == run.store.last_job]
            if steps and not any(step.strategy.has_effects and step.strategy.writes for step in steps):
                keys = keys_before(list(run.steps()), steps[-1])
                differ.compare_results(base_run.store.last_result, run.store.last_result, keys)
            differ.compare_left_out(before, after)
        differ.compare_targets(before, after)
    try:
        return differ.result(before, after, None if base is None else str(base))
    except UsageError as error:
        raise ConfigError([config.document.fault(None, host.secrets.mask(str(error)))]) from None


def _for(rehearsal: Rehearsal, host: Host) -> Host:
    return replace(host, substitute=rehearsal.substitute, new_cache=None, cache_tables=False, moves_marks=False)


@contextmanager
def _scratch() -> Iterator[Path]:
    with TemporaryDirectory(prefix="pipecfg-preview-") as folder:
        yield Path(folder).resolve()
