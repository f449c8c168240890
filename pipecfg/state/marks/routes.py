"""Finds where the batches of a pipeline's incremental steps go: their targets, and the steps that lead to each."""

import re
from collections.abc import Iterable

from pipecfg.bind.pipeline import BoundJob, BoundStep, CompiledPipeline
from pipecfg.check.order import Routes as FlowRoutes
from pipecfg.protocols import Sql
from pipecfg.run.incremental import FILES
from pipecfg.spec.templates import Template, path_prefixes, placeholders
from pipecfg.state.journal.definitions import spell
from pipecfg.storage.locations import Location

Steps = set[BoundStep]
_GATES = ("check", "fail", "stop")
_TABLE = r"""\s+(if exists\s+)?(\S+[.])?"?{}"?\s*([;']|$|cascade|restart)"""  # in a statement without a condition
_DROPS, _EMPTIES = rf"drop\s+table{_TABLE}", rf"(delete\s+from|truncate(\s+table)?|drop\s+table){_TABLE}"


class Routes:
    """A target is a step with an effect that comes after an incremental step, its source.

    A function or a GET is one only if no later target uses its output. A loop over the batch and a nested config are
    each one target, whatever they hold.
    """

    def __init__(self, pipeline: CompiledPipeline) -> None:
        self.pipeline = pipeline
        self.sources: dict[BoundStep, Steps] = {}  # a step is skipped if these have nothing new
        self.batches: dict[BoundStep, Steps] = {}  # the sources whose rows are in a step's output
        self.stored: dict[str, Steps] = {}  # the steps that give each stored result
        self.leads: dict[BoundStep, Steps] = {}  # for each target, the steps that lead to it
        self.staging: dict[BoundStep, Steps] = {}  # those of them that replace what it, or another of them, reads
        self.wholes: Steps = set()  # the targets that have several effects
        # A target that takes a call's answer goes by that call's marks, since the answer cannot be had again.
        self.answered_by: dict[BoundStep, BoundStep] = {}
        self.unmarked: Steps = set()  # the steps that need a batch, but have no mark unless the run's result has one
        self._inputs: dict[BoundStep, Steps] = {}  # what a step's output stems from
        self._uses: dict[BoundStep, Steps] = {}  # what its effect stems from
        self._reads: dict[BoundStep, Steps] = {}  # the writes that it reads back
        self._batch_loops: Steps = set()
        self._gates: Steps = (
            set()
        )  # the steps that decide, by what a function or a call says of a batch, if a run goes on
        self._gates_before: dict[BoundStep, Steps] = {}
        self._with_rows: Steps = set()  # the targets that get a batch's rows
        self._paths = pipeline.config.flow.paths if pipeline.config.flow and pipeline.follows_flow else ()
        for job in pipeline.jobs.values():
            self._trace(job)
        for job in reversed(pipeline.jobs.values()):
            self._find_targets(job)
        self.leads = dict(reversed(self.leads.items()))
        self._settle()

    def job_of(self, step: BoundStep) -> BoundJob:
        return self.pipeline.jobs[step.spec.job]

    def targets_of(self, source: BoundStep) -> list[BoundStep]:
        """Return the targets that have a mark for this source."""
        return [
            target
            for target in self.leads
            if source in self.sources[target]
            and not (target in self.answered_by and source in self.sources[self.answered_by[target]])
        ]

    def takes_rows(self, target: BoundStep) -> bool:
        """Return whether a target gets a batch's rows, and does not only come after them."""
        return target in self._with_rows

    def conditions(self, step: BoundStep) -> set[str]:
        """Return the `when` of a step and that of its job."""
        jobs = (job for job in self.pipeline.all_jobs if job.name == step.spec.job)
        return {
            when.expressions[0].text.strip() if isinstance(when, Template) else spell(when)
            for when in (part.options["when"] for part in (*jobs, step) if "when" in part.options)
        }

    def are_on_different_branches(self, one: BoundStep, other: BoundStep) -> bool:
        if not (self._paths and (flow := self.pipeline.config.flow)) or one.spec.job == other.spec.job:
            return False
        before = FlowRoutes(flow).before
        return one.spec.job not in before(other.spec.job) and other.spec.job not in before(one.spec.job)

    def is_leading(self, step: BoundStep) -> bool:
        return any(step in leads for leads in self.leads.values())

    def is_staging(self, step: BoundStep) -> bool:
        return any(step in staging for staging in self.staging.values())

    def end_of(self, call: BoundStep) -> BoundStep | None:
        """Return the step or the job after which every target has had this call's answer; None if none takes it."""
        if not (takers := [target for target in self.leads if self.answered_by.get(target) is call]):
            return None
        return takers[-1] if takers[-1].spec.job == call.spec.job else self.job_of(takers[-1])

    def _trace(self, job: BoundJob) -> None:
        previous, around = self._entering(job), self._producers(job.results)
        if self._is_loop_over_batch(job, previous) and not any(step.is_incremental for step in job.steps):
            self._batch_loops.add(job)
        seen: Steps = set()
        if not any(step.is_incremental for step in job.steps):
            named = self._producers(name for step in job.steps for name in step.results)
            given = {step for step in previous if step.spec.job in job.results_from}
            seen = self._handed_on(around | named | given)
        for step in job.steps:
            self._trace_step(step, previous, around)
            rows = self._rows_in(self._uses[step] | self._inputs[step])
            self.batches[step] = self._rows_in(self._inputs[step]) | ({step} if step.is_incremental else set())
            self.sources[step] = (
                set() if step.is_incremental else rows if rows and not is_execute(step) else rows | seen
            )
            seen |= rows | self.batches[step]
            self._gates_before[step] = set(self._gates)
            if step.strategy.traits.declared and step.strategy.name in _GATES:
                self._note_gate({step})
            previous = {step}
            for name in (step.options.get(option) for option in ("store", "rejects")):
                if isinstance(name, str):
                    self.stored.setdefault(name, set()).add(step)
        self.stored[job.name] = previous
        for name in job.stores.keys() - self.stored.keys():  # the job's own options store it, or a template names it
            if name == job.options.get("rejects"):
                self.stored[name] = {
                    step for step in job.steps if step.strategy.traits.rejects or "per" in step.options
                }
            else:
                self.stored[name] = {step for step in job.steps if "store" in step.options} | previous
        if any(path.start == job.name and path.value is not None for path in self._paths):
            self._note_gate(previous | self._named_in([path.value for path in self._paths if path.start == job.name]))

    def _trace_step(self, step: BoundStep, previous: Steps, around: Steps) -> None:
        assert step.binding
        job, named = self.job_of(step), self._producers(step.results) | around
        if step.strategy.sees_store:
            jobs = {job.name, *job.results_from}
            named |= {other for steps in self.stored.values() for other in steps if other.spec.job in jobs}
        writes = [write for write in self.batches if self._reads_back(step, write)]
        self._reads[step] = {*writes, *(first for write in writes for first in self._reads[write])}
        names_previous = any("previous" in placeholder.names for placeholder in step.spec.placeholders())
        has_input = step.strategy.input is not None and step.binding.input is None
        takes_previous = names_previous or (has_input and not is_execute(step))
        self._uses[step] = named | self._reads[step] | (previous if takes_previous else set())
        may_hand_on = has_input or "when" in step.options or "on_failure" in step.options
        self._inputs[step] = (set() if is_execute(step) else self._uses[step]) | (previous if may_hand_on else set())
        if self._is_loop_over_batch(step, previous):
            self._batch_loops.add(step)

    def _entering(self, job: BoundJob) -> Steps:
        """Return the steps whose output may be the job's input."""
        before = (path.start for path in self._paths if path.end == job.name and path.type != "on_failure")
        return self._producers([*before, *filter(None, [job.input_from])])

    def _producers(self, names: Iterable[str]) -> Steps:
        return {step for name in names for step in self.stored.get(name, ())}

    def _rows_in(self, steps: Steps) -> Steps:
        return {source for step in steps for source in self.batches[step]}

    def _handed_on(self, steps: Steps) -> Steps:
        return self._rows_in(steps) | {source for step in steps for source in self.sources[step]}

    def _is_loop_over_batch(self, step: BoundStep, previous: Steps) -> bool:
        items = set(previous) if isinstance(step, BoundJob) and "per" in step.options else set()
        if any("previous" in placeholder.names for placeholder in placeholders(step.options.get("foreach"))):
            items |= previous
        return bool(self._rows_in(items | self._named_in(step.options.get("foreach"))))

    def _named_in(self, value: object) -> Steps:
        """Return the steps that give the results which a value's templates name."""
        named = (self.stored if found.references is None else found.references for found in placeholders(value))
        return self._producers(name for paths in named for path in paths for name in path_prefixes(path))

    def _note_gate(self, steps: Steps) -> None:
        answers = (step for step in self._ancestry(steps) if has_effect(step) and not step.strategy.traits.passes_on)
        if any(self.batches[step] and not step.is_incremental for step in answers):
            self._gates |= steps

    def _ancestry(self, steps: Steps) -> Steps:
        """Return the steps, and all that their outputs stem from."""
        found, waiting = set(steps), list(steps)
        while waiting:
            waiting += (new := self._inputs[waiting.pop()] - found)
            found |= new
        return found

    def _reads_back(self, step: BoundStep, write: BoundStep) -> bool:
        """Return whether a step may read what an earlier one has replaced with a batch."""
        arguments, job = write.arguments, self.job_of(step)
        if is_execute(write):
            is_part = not any(is_by_files(source.options["incremental"]) for source in self.sources[write])
            is_near = write in job.steps or (is_part and is_execute(step))
            return is_near and _reads_from(step, write) and self._builds_from_batch(write)
        if not (is_standard(write, "write") and self.batches[write]):
            return False
        from pipecfg.write.change import effect_of

        if effect_of(arguments).keeps_rows:
            return False
        if write in job.steps and arguments.get("mode") == "replace" and _is_handed_file(step, write):
            return True
        if not is_execute(step):
            # New files may be a whole table, such as the latest export, which other jobs need at every run.
            by_files = any(is_by_files(source.options["incremental"]) for source in self.batches[write])
            is_part = arguments.get("mode") == "replace" and not by_files
            is_near = write in job.steps or (is_part and not step.is_incremental)
            return is_near and _reads_from(step, write)
        is_unparsed = any(place.kind == "database" and not place.table for place in step.touched)
        is_near = write in job.steps or (is_unparsed and write.spec.job in job.depends_on)
        return _reads_from(step, write) or _says(step, "" if is_near else r"\b{}\b", write)

    def _builds_from_batch(self, execute: BoundStep) -> bool:
        """Return whether statements, with the others so far that change their tables, make those anew from a batch."""
        group = [step for step in self._inputs if self.sources.get(step) and _written(step) & _written(execute)]
        return (
            execute in group
            and all(is_execute(step) and _written(step) <= _written(group[0]) for step in group)
            and any(_reads_from(step, write) for step in group for write in self._reads[step] - {*group})
            and _only_replaces(group[0])
        )

    def in_step_with(self, write: BoundStep) -> list[BoundStep]:
        """Return the targets that must have the same mark, since they pass rows through a table that is emptied."""
        if not is_standard(write, "write") or write.arguments.get("mode") != "append":
            return []
        steps = [step for step in self.sources if step is write or is_execute(step)]
        before, after = steps[: steps.index(write)], steps[steps.index(write) + 1 :]
        users = [step for step in after if _says(step, r"\b{}\b", write)]
        if any(_says(step, _EMPTIES, write) for step in before) or any(_says(step, _DROPS, write) for step in users):
            return [write, *users]
        return users if any(_says(step, _EMPTIES, write) for step in users) else []

    def _find_targets(self, job: BoundJob) -> None:
        """Find a job's targets, once those of all later jobs are known."""
        for step in reversed(job.steps):
            if not self.sources[step]:
                continue
            if not has_effect(step):
                self.unmarked |= {step} if is_standard(step, "emit") else set()
            elif readers := [target for target in self.leads if self._stages(step, target)]:
                for target in readers:
                    self.staging[target].add(step)
            elif not _is_harmless(step) and (step.strategy.traits.passes_on or self._rows_in(self._uses[step])):
                self._add_target(step, self._uses[step])
            elif self.is_leading(step):
                continue
            elif _is_harmless(step) and step.options.get("cache", job.options.get("cache")):
                self.unmarked.add(step)
            else:
                self._add_target(step, self._uses[step])
        if job in self._batch_loops and (inner := [step for step in job.steps if step in self.leads]):
            self.sources[job] = self._handed_on(set(job.steps))
            self._add_target(job, {used for step in job.steps for used in self._uses[step] | self._inputs[step]})
            self.leads[job] -= set(job.steps)
            for step in inner:
                del self.leads[step]
                self.staging[job] |= self.staging.pop(step) - set(job.steps)

    def _stages(self, write: BoundStep, target: BoundStep) -> bool:
        return any(write in self._reads[step] for step in (*self.leads[target], *steps_of(target)))

    def _add_target(self, target: BoundStep, uses: Steps) -> None:
        gates = {gate for gate in self._gates_before[steps_of(target)[0]] if self.batches[gate] & self.sources[target]}
        self.leads[target], self.staging[target] = self._ancestry(uses | gates), set()
        self._with_rows |= {target} if self._rows_in(uses) else set()
        if target in self._batch_loops or target.strategy.runs_config:
            self.wholes.add(target)

    def _settle(self) -> None:
        """Find the targets that take an answer, and the steps that are needed though their sources have nothing."""
        for target, leads in self.leads.items():
            calls = (
                call
                for call in self.leads
                if not leads.isdisjoint(steps_of(call)) and not (call.binding and call.strategy.traits.passes_on)
            )
            if call := next(calls, None):
                self.answered_by[target] = self.answered_by.get(call, call)
        for step in reversed(self._inputs):
            for used in self._uses[step] | self._inputs[step]:
                is_needed = not (self.sources[step] and self.sources[step] <= self.sources[used])
                if is_needed and not self.batches[used] and used not in self.leads:
                    self.sources[used] = set()


def link_staging(pipeline: CompiledPipeline) -> None:
    """Have each job need those that stage rows for it, so that they run, without effects, when it is selected."""
    routes = Routes(pipeline)
    for target, staging in routes.staging.items():
        job = routes.job_of(target)
        job.results_from |= (others := {step.spec.job for step in staging} - {job.name})
        job.depends_on |= others


def steps_of(target: BoundStep) -> list[BoundStep]:
    return target.steps if isinstance(target, BoundJob) else [target]


def is_standard(step: BoundStep, name: str) -> bool:
    """Return whether the step calls pipecfg's own strategy of this name."""
    return bool(step.binding) and step.strategy.name == name and step.strategy.traits.declared


def is_execute(step: BoundStep) -> bool:
    return is_standard(step, "execute")


def is_by_files(incremental: object) -> bool:
    return "column" not in incremental if isinstance(incremental, dict) else incremental == FILES


def _reads_from(step: BoundStep, write: BoundStep) -> bool:
    return any(read.overlaps(place) for read in step.touched if not read.writes for place in _written(write))


def _written(step: BoundStep) -> set[Location]:
    return {place for place in step.touched if place.writes}


def _only_replaces(execute: BoundStep) -> bool:
    """Return whether statements make each table that they change anew, from other tables."""
    from pipecfg.databases.sql_tables import Action, tables_in

    uses = [tables_in(place.query or "?", place.text) for place in execute.locations]
    return not _reads_from(execute, execute) and all(
        use.is_complete and {*use.changed(*Action)} == {*use.changed(Action.BUILD, Action.DROP, Action.EMPTY)}
        for use in uses
    )


def _is_handed_file(step: BoundStep, write: BoundStep) -> bool:
    """Return whether a call or an `execute` is given the path of a file that is written, as to upload it."""
    path = write.spec.arguments.get("path") or write.spec.shorthand
    is_caller = has_effect(step) and (is_call(step) or is_execute(step))
    given = spell([step.spec.shorthand, dict(step.spec.arguments)])
    return bool(path) and is_caller and spell(path).strip("'") in given


def _says(execute: BoundStep, pattern: str, write: BoundStep) -> bool:
    """Return whether an `execute` on a write's database has this pattern, with the table's name in place of {}."""
    assert execute.binding
    sql = execute.arguments.get("sql")
    text = str(sql) if isinstance(sql, Sql) else spell(execute.binding.arguments.get("sql"))
    return any(
        re.search(pattern.format(re.escape((table.table or "").rpartition(".")[2])), text, re.IGNORECASE)
        for table in write.locations
        if table.kind == "database" and any(map(table.overlaps, execute.locations))
    )


def effects_in(target: BoundStep) -> list[BoundStep]:
    """Return the steps that may have effects among those that a step or a job runs, as far as they are known."""
    found = []
    for step in steps_of(target):
        nested = [effect for pipeline in step.nested for inner in pipeline.steps() for effect in effects_in(inner)]
        is_unknown = step.strategy.runs_config and not step.nested
        found += [step] if step.strategy.has_effects or is_unknown else nested
    return found


def has_effect(step: BoundStep) -> bool:
    return bool(effects_in(step))


def is_call(target: BoundStep) -> bool:
    """Return whether a target writes to no file or table."""
    return not any(step.strategy.writes for step in effects_in(target))


def _is_harmless(step: BoundStep) -> bool:
    """Return whether a step may run again for rows that it has had, as a function or a GET may."""
    return not any(
        effect.strategy.traits.declared
        and (effect.strategy.writes or not effect.strategy.is_repeatable(effect.arguments))
        for effect in effects_in(step)
    )
