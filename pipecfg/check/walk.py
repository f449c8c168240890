"""Walks a job as the runner will, with the `check` of each option in place of its `run`."""

from collections.abc import Generator, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from pipecfg.bind.pipeline import BoundJob, BoundStep, CompiledPipeline
from pipecfg.bind.scope import Names, Unknown
from pipecfg.check.dry_run import Dependencies, dry_run
from pipecfg.check.read_back import read_back_errors
from pipecfg.check.recovery import rebound, replace_placeholders
from pipecfg.errors import ColumnTypeError, Fault, NotFound, UnknownColumn, UsageError
from pipecfg.protocols import Table, UnknownUntilRun
from pipecfg.run.options import NESTING, option_named, resolve_setting, with_options
from pipecfg.run.state import Action, Reachability, Run, RunningStep, StepCall
from pipecfg.spec.model import StepSpec
from pipecfg.spec.scalars import as_text
from pipecfg.spec.templates import (
    RESOURCES,
    InvalidPlaceholder,
    Placeholder,
    ResourceReference,
    placeholders,
    referenced_name,
)


class Walker:
    """Checks jobs one after another, and notes on each what it depends on and stores."""

    def __init__(self, run: Run, pipeline: CompiledPipeline, dependencies: Dependencies) -> None:
        self.run, self.config, self.pipeline, self.dependencies = run, run.config, pipeline, dependencies
        self._producers: dict[str, BoundJob] = {}  # the job that stores each result
        self._shadowed: dict[str, str] = {}  # for each result whose name a later loop's items have stored too: the loop
        self._reachability = Reachability.CERTAIN  # of all that follows; a `stop` lowers it
        self._job: BoundJob
        run.shared[Dependencies] = dependencies  # for a config that runs as a step

    def check_job(self, job: BoundJob, input: object, reachability: Reachability = Reachability.CERTAIN) -> None:
        self._job = job
        self._check_needs(job)
        self._note_used_results(job, [job.input_from])
        shadowed = {name: self._producers[name] for name in job.item_names if name in self._producers}
        output = self._check(StepCall(self.run, job, input, reachability=reachability))
        for name in job.stores.keys() - self.run.store.results.keys():  # they have ended with their items
            del self._producers[name]
        self._producers |= shadowed
        self._shadowed |= dict.fromkeys(shadowed, job.name)
        if job is not self.pipeline.finally_:
            self.run.store.put(job.name, output)
            self._note_stored(job.name, output)
        else:  # it runs with any job, and takes files and tables as they are
            job.depends_on = set(job.results_from)

    def fault(self, step: StepSpec, error: UsageError) -> Fault:
        return self.config.fault(step, error, self.run.environment.secrets.mask(str(error)))

    def _check(self, call: StepCall) -> object:
        """Check a step or a job inside its options, and return what is known of its output."""
        step = call.step
        call.reachability = max(call.reachability, self._reachability)
        call = self._with_defined_names(call)
        if step.options:
            self._check_option_names(step)
        body = partial(self._check_body, step)
        step.output = with_options(body, call.step.options, self._check_option)(call) if step.options else body(call)
        return step.output

    def _check_body(self, step: BoundStep, call: StepCall) -> object:
        if call.reachability is Reachability.WILL_NOT_RUN:
            call = replace(call, previous=Unknown(call.spec))
        if not isinstance(step, BoundJob):
            return self._check_strategy(call, step)
        if step.options.get("per") is not None:
            from pipecfg.check.dry_run import worker_errors

            self._report(call, worker_errors(call))
        output = call.previous
        for inner_step in step.steps:
            output = self._check(call.of(inner_step, output))
        return output

    def _check_strategy(self, call: StepCall, step: BoundStep) -> object:
        """Dry-run a step, report its errors, and return what is known of its output."""
        dependencies, job = self.dependencies, self._job
        if call.reachability is Reachability.WILL_NOT_RUN:  # so its values need not exist, and it touches nothing
            call = rebound(call, replace_placeholders(call.spec, _unresolved))
            dependencies, job = Dependencies(dependencies.tables), BoundJob(job.spec)
        step.may_run |= call.reachability is not Reachability.WILL_NOT_RUN
        errors, output = dry_run(call, step, job, dependencies)
        self._report(call, errors)
        if step.binding:
            self._report(call, read_back_errors(call, step) if step.locations else ())
            traits = step.strategy.traits
            if traits.ends_run and call.reachability is not Reachability.WILL_NOT_RUN:
                self._reachability = Reachability.MAY_NOT_RUN
            if traits.results and not step.binding.errors and not any(map(_is_unknown, step.arguments.values())):
                with suppress(UsageError):  # the dry run has reported it
                    self._note_used_results(step, map(call.run.store.find, traits.results(step.arguments)))
        return output

    def _check_option(self, option: str, action: Action, options: Mapping[str, object], call: StepCall) -> object:
        """Check `action` inside one option, and return what is known of the output."""
        names = [name for name in option_named(option).settings if options.get(name) is not None]
        settings = {name: self._setting(option, name, call) for name in names}
        check = option_named(option).check
        try:
            output = check(action, call, **settings) if check else action(call)
        except UsageError as error:
            self._report(call, [error])
            output = Unknown(call.spec)
        if option in ("store", "rejects") and isinstance(name := settings[option], str):
            if name in self.pipeline.jobs:
                self._report(call, [UsageError(f"there is already a result named '{name}': a job's", name)])
            self._note_stored(name, call.run.store.results[name])
        return output

    def _setting(self, option: str, name: str, call: StepCall) -> object:
        """Return the value of an option's setting, or `Unknown` if it has a fault or only the run can tell."""
        value = call.step.options[name]
        if call.reachability < Reachability.WILL_NOT_RUN or not isinstance(value, Placeholder):
            try:
                with RunningStep(call), suppress(UnknownUntilRun):
                    return resolve_setting(option, name, value, call)
            except UsageError as error:
                self._report(call, [error])
        return Unknown()

    def _check_option_names(self, step: BoundStep) -> None:
        names = {name for name, value in step.options.items() if value is not None} - {"description", *NESTING}
        for name in names:
            owners = [option for option in NESTING if name in option_named(option).settings] if name != "needs" else []
            if name == "needs" and not isinstance(step, BoundJob):
                self._report_at(step, UsageError("'needs' is an option of a job: put it beside the job's name", name))
            elif owners and all(step.options.get(option) is None for option in owners):
                owner = " or ".join(f"'{option}'" for option in owners)
                self._report_at(step, UsageError(f"'{name}' goes with {owner}", name))

    def _check_needs(self, job: BoundJob) -> None:
        needs, jobs = job.options.get("needs"), self.pipeline.jobs
        for entry in needs if isinstance(needs, list) else [] if needs is None else [needs]:
            name = as_text(entry)
            if isinstance(entry, Placeholder | list | dict):
                error = UsageError("'needs' is a list of the names of jobs, such as [orders]")
            elif name not in jobs:
                error = UsageError(f"there is no job '{name}'", name, jobs)
            elif name not in self.run.store.results:
                error = UsageError(f"job '{name}' has not finished by then", name)
            else:
                self._depend_on(jobs[name])
                job.results_from |= {name} if job.sees_store else set()
                continue
            error.line = job.spec.lines.get("needs")
            self._report_at(job, error)

    def _with_defined_names(self, call: StepCall) -> StepCall:
        """Report undefined names, note the results that are named, and return the call without the bad placeholders."""
        spec, broken = call.spec, []
        for placeholder in spec.placeholders():
            has_item = "foreach" in spec.options and placeholder not in map(spec.options.get, ("when", "foreach"))
            names = {
                **call.names,
                **({"item": None} if has_item else {}),
                **({"mark": None} if call.step.is_incremental else {}),
            }
            scope = replace(call, names=names).scope
            if errors := undefined_names(placeholder, scope, self.pipeline):
                broken.append(placeholder)
                self._report_at(call.step, *errors)
            else:
                self._note_used_results(call.step, _named_results(placeholder, scope))
        if not broken:
            return call
        return rebound(
            call,
            replace_placeholders(
                spec, lambda placeholder: _unresolved(placeholder) if placeholder in broken else placeholder
            ),
        )

    def _note_stored(self, name: str, value: object) -> None:
        """Note that the current job stores the result of this name."""
        self._producers[name], self._job.stores[name] = self._job, value
        self._shadowed.pop(name, None)

    def _note_used_results(self, step: BoundStep, names: Iterable[str | None]) -> None:
        """Note that the step uses these results, so that its job depends on those that store them."""
        for name in self._producers.keys() & names:
            if loop := self._shadowed.get(name):
                self._report_at(step, _unchanged_by_loop(name, loop))
            step.results.add(name)
            self._depend_on(producer := self._producers[name])
            self._job.results_from |= {producer.name} - {self._job.name}
            if name == producer.name:
                self._job.uses.add(name)

    def _depend_on(self, other: BoundJob) -> None:
        if other is not self._job:
            self._job.depends_on.add(other.name)
            self.dependencies.runs_after(self._job, [other])

    def _report(self, call: StepCall, errors: Iterable[UsageError]) -> None:
        self._report_at(call.step, *(error for error in errors if not _is_excused(error, call.reachability)))

    def _report_at(self, step: BoundStep, *errors: UsageError) -> None:
        for error in errors:
            faults = self._job.missing if isinstance(error, NotFound) else self.pipeline.faults
            faults.append(self.fault(step.spec, error))


def _is_excused(error: UsageError, reachability: Reachability) -> bool:
    """Return whether the error is no fault in a step that may fail, or may not run."""
    if isinstance(error, UnknownColumn | ColumnTypeError):
        return reachability >= (Reachability.WILL_NOT_RUN if error.suggestion else Reachability.MAY_NOT_RUN)
    return isinstance(error, NotFound) and reachability >= Reachability.MAY_FAIL


def _is_unknown(value: Any) -> bool:
    return isinstance(value, Unknown)


def _unresolved(placeholder: Placeholder) -> Placeholder:
    return InvalidPlaceholder(placeholder.line, "", placeholder)


def undefined_names(placeholder: Placeholder, scope: Names, pipeline: CompiledPipeline) -> list[UsageError]:
    """Return an error for each name that a placeholder cannot have, even in a branch that the run will not take."""
    names = sorted(name for name in placeholder.names if name not in scope)
    errors = [UsageError(f"undefined name '{name}'{_advice(name, scope)}", name, scope) for name in names]
    if isinstance(placeholder, ResourceReference) and placeholder.path not in scope[RESOURCES]:
        errors.append(UsageError(f"there is no resource '{placeholder.path}'", placeholder.path, scope[RESOURCES]))
    for path in placeholder.references or ():
        try:
            referenced_name(path, scope["context"])
        except UsageError as error:
            errors.append(_why_not_stored(str(error.near), pipeline) or error)
    for found in errors:
        found.line = placeholder.line
    return errors


def _unchanged_by_loop(name: str, loop: str) -> UsageError:
    return UsageError(
        f"'{name}' would still be what it was before job '{loop}', since what an item stores ends with the item. "
        f"For the outputs of all items, use context:{loop}; for the earlier value, use another name in the loop",
        name,
    )


def _why_not_stored(name: str, pipeline: CompiledPipeline) -> UsageError | None:
    if any(job.name == name for job in pipeline.config.jobs):
        return UsageError(f"job '{name}' has not finished by then", name)
    if loop := next((job.name for job in pipeline.jobs.values() if name in job.item_names), None):
        return UsageError(
            f"'{name}' belongs to one item of job '{loop}', from the step that stores it to the item's end. "
            f"For the outputs of all items, use context:{loop}",
            name,
        )
    return None


def _advice(name: str, scope: Names) -> str:
    if name == "item":
        return "; it exists inside a step or job with `foreach`, but not in that one's own `when`"
    if name == "mark":
        return "; it exists in a step with `incremental`"
    if name in scope["context"]:
        return f"; a stored result is context.{name}"
    hyphenated = next((known for known in scope if name in known.split("-")), None)
    return f"; a name with a hyphen is context['{hyphenated}']" if hyphenated else ""


def _named_results(placeholder: Placeholder, scope: Names) -> set[str]:
    """Return the names that a sound placeholder takes from `context`."""
    context = scope["context"]
    return (
        set(context)
        if placeholder.references is None
        else {referenced_name(path, context) for path in placeholder.references}
    )


def unsafe_deletions(pipeline: CompiledPipeline, of_input: str | None = None) -> Generator[Fault, None, str | None]:
    """Yield a fault for each write whose `delete_missing` would delete rows that are only left out of its input.

    A table's gap is the option that has left rows out of it. That of the pipeline's result is returned.
    """
    gaps: dict[str, str | None] = {}  # of the stored results

    def first(*found: str | None) -> str | None:
        return next(filter(None, found), None)

    def gap_of(step: BoundStep) -> str | None:
        return first(*(name for name in ("incremental", "rejects") if step.options.get(name) is not None))

    gap = None
    for job in pipeline.jobs.values():
        handed_on = job.results_from if pipeline.follows_flow else [job.input_from or ""]
        gap = first(of_input, *map(gaps.get, handed_on))
        for step in job.steps:
            if not step.binding:
                continue
            takes_previous = step.strategy.input is not None and step.binding.input is None
            named = () if takes_previous and step.strategy.traits.passes_on else step.results
            gap = first(gap if takes_previous else None, *map(gaps.get, named))
            setting = step.arguments.get("delete_missing")
            deletes = step.strategy.traits.declared and (setting is True or isinstance(setting, Unknown))
            if deletes and (problem := _what_is_deleted(job, step, gap)):
                error = UsageError(f"`delete_missing` would delete {problem}", "delete_missing")
                yield pipeline.config.fault(step.spec, error)
            if step.nested and not step.nested[0].faults:
                gap = yield from unsafe_deletions(step.nested[0], gap)
            gap = first(gap, gap_of(step), gap_of(job) if step.strategy.traits.rejects else None)
            gaps |= {name: gap for name in [step.options.get("store")] if isinstance(name, str)}
        gap = first(gap, gap_of(job))
        gaps |= {name: gap for name in (job.name, job.options.get("store")) if isinstance(name, str)}
    return gap


def _what_is_deleted(job: BoundJob, write: BoundStep, gap: str | None) -> str | None:
    if gap == "incremental":
        return "the rows of earlier runs, since `incremental` gives only new ones; read all rows, or use `delete_when`"
    if gap:
        return "the keys of the rows that `rejects` has set aside; leave out one of the two"
    in_loop = any(step.options.get(option) is not None for step in (job, write) for option in ("foreach", "per"))
    target = [write.spec.shorthand, *map(write.spec.arguments.get, ("path", "database", "table"))]
    may_differ = any(
        part.names & {"item", "previous"} or part.references is None or (part.references and job.item_names)
        for part in placeholders(target)
    )
    if in_loop and not may_differ:
        return "the rows of the loop's other items; put the item in the target's name, or write once after the loop"
    return None


def unchecked_columns(job: BoundJob) -> Fault | None:
    """Return a note on the step after which a job's table steps could not be checked against their columns."""
    source = None
    for step in job.steps:
        if source and step.binding and step.strategy.takes_table and not step.strategy.traits.passes_on:
            spec = source.spec
            message = f"from '{spec.name}' on, the columns of job '{job.name}' are not known before the run"
            return Fault(spec.file, spec.line, message)
        is_unknown = isinstance(step.output, Unknown) or (isinstance(step.output, Table) and step.output.open)
        source = (source or step) if is_unknown else None
    return None
