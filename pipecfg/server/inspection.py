"""The worker's actions for an editor: a config's faults and columns, its graph, its marks, and what a run would do."""

import json
import re
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from operator import itemgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

from toolz import keyfilter, unique

from pipecfg.bind.pipeline import CompiledPipeline
from pipecfg.bind.registry import Registry
from pipecfg.bind.scope import Unknown
from pipecfg.check.compiler import compile_pipeline
from pipecfg.check.walk import unchecked_columns
from pipecfg.context import PipelineContext
from pipecfg.errors import ConfigError, Fault, StepError
from pipecfg.preview.copies import database_file
from pipecfg.preview.rehearsal import Rehearsal
from pipecfg.preview.report import Grid, Heading, Report
from pipecfg.protocols import Table
from pipecfg.run.events import Event
from pipecfg.run.runner import Keep
from pipecfg.security.redaction import Secrets
from pipecfg.server.artifacts import Messages, collect_head, head_fields, mask_text, to_masked_json
from pipecfg.server.settings import PREVIEW_ROWS, Task
from pipecfg.server.task_context import task_confinement
from pipecfg.spec.model import Config, JobSpec, StepSpec, TestSpec
from pipecfg.state.marks.report import Report as MarkReport
from pipecfg.tables.pending import DryWork
from pipecfg.testing.runner import PipelineTest
from pipecfg.views.graph import build_graph, draw
from pipecfg.views.reference import describe_strategy


def describe_fault(fault: Fault, file: str, mask: Callable[[str], str]) -> dict[str, Any]:
    fault = fault.seen_from(file)
    return asdict(fault) | {"message": mask(fault.message), "text": mask(fault.text)}


def check(pc: PipelineContext, task: Task) -> dict[str, Any]:
    mask = pc.secrets.mask

    def columns(value: object) -> dict[str, str] | None:
        if not isinstance(value, Table) or value.open:
            return None
        return {mask(name): kind for name, kind in value.type_names().items()}

    file, numbers = pc.config.document.file, _step_numbers(pc.config)

    describe = partial(describe_fault, file=file, mask=mask)
    steps, results = [], dict[str, object]()
    with task_confinement(pc, task):
        pipeline = pc.compile(with_tests=True)
        for job in pipeline.all_jobs:
            before = None
            for bound in job.steps:
                step, after, is_here = bound.spec, columns(bound.output), job.spec.file == file
                position = {
                    "step": numbers[step.id],
                    "job": mask(step.job),
                    "name": mask(step.name),
                    "line": step.line if is_here else None,
                    "last_line": step.last_line if is_here else None,
                }
                steps.append(position | {"columns_in": before, "columns_out": after})
                before = after
            results |= {mask(name): columns(value) for name, value in job.stores.items()}
    return {
        "faults": [describe(fault) for fault in ConfigError([*pipeline.faults, *pipeline.missing]).faults],
        "unchecked": [describe(note) for job in pipeline.all_jobs if (note := unchecked_columns(job))],
        "steps": sorted(steps, key=itemgetter("step")),
        "results": results,
        "inputs": [mask(path) for path in _input_paths(pipeline)],
    }


def _input_paths(pipeline: CompiledPipeline) -> list[str]:
    """Return the local paths that steps read and none writes, with the files of databases."""
    places = [place for step in pipeline.steps() for place in step.locations]
    files = [(file, place.writes) for place in places if (file := place if place.is_local else database_file(place))]
    written = [file for file, writes in files if writes]
    return sorted({file.local_text for file, _ in files if not any(map(file.overlaps, written))})


def _steps(config: Config) -> list[tuple[JobSpec, StepSpec]]:
    return [(job, step) for job in filter(None, [*config.jobs, config.finally_]) for step in job.steps]


def _step_numbers(config: Config) -> dict[str, int]:
    """Return the number of each step by its id. A line would not do: steps may share one, or be in other files."""
    return {step.id: number for number, (_, step) in enumerate(_steps(config))}


def outline(pc: PipelineContext, task: Task) -> dict[str, Any]:
    with task_confinement(pc, task):
        pc.outline()
    return {"faults": []}


def strategies(pc: PipelineContext, task: Task) -> dict[str, Any]:
    """Describe the strategies of the config's one module. Defaults are left out, since one may be a credential."""
    [module] = pc.config.modules
    with task_confinement(pc, task):
        registry = pc.strategies()
        names = sorted({*registry.names()} - {*Registry().names()})
        found: list[dict[str, Any]] = [describe_strategy(registry[name]) | {"module": module} for name in names]
    for argument in (argument for strategy in found for argument in strategy["arguments"]):
        argument["default"] = None
    return {"strategies": json.loads(json.dumps(found, default=str))}


def graph(pc: PipelineContext, task: Task) -> dict[str, Any]:
    with task_confinement(pc, task):
        model = build_graph(pc.outline(), pc.secrets.mask)
    numbers = _step_numbers(pc.config)
    for row in (row for node in model.nodes for row in node.rows if row.step.id in numbers):
        is_here = row.step.file == pc.config.document.file
        row.link = f"step:{numbers[row.step.id]}:{row.step.line if is_here else ''}"
    svg = draw(model, "svg").decode()
    svg = re.sub(r'<a xlink:href="step:(\d+):(\d*)"[^>]*>', r'<a data-step="\1" data-line="\2">', svg)
    return {"svg": svg[svg.index("<svg") :]}


def marks(pc: PipelineContext, task: Task) -> dict[str, Any]:
    with task_confinement(pc, task), pc.inspection() as run:
        pipeline = compile_pipeline(run, Unknown())
        pipeline.raise_faults()
        run.pending = DryWork()  # so that no resource creates its tables
        try:
            found = sorted(MarkReport(run, pipeline, None).sources())
        finally:
            run.resources.close(None)
    sources = [{"source": source, "targets": [target._asdict() for target in targets]} for source, targets in found]
    return {"sources": json.loads(to_masked_json(sources, pc.secrets))}


def trace(pc: PipelineContext, task: Task) -> dict[str, Any]:
    """If a step fails, the reply has its `faults` and the steps up to it."""
    faults = []
    with task_confinement(pc, task):
        try:
            found = pc.trace(task.input, where=task.where)
        except StepError as error:
            if error.refused:
                raise
            found, faults = error.trace, [failure.fault for failure in error.failures]
        except ConfigError as error:
            worded = (replace(fault, message=fault.message.removeprefix("--where: ")) for fault in error.faults)
            raise ConfigError(list(worded)) from None
        finally:
            if task.where and task.trusted and pc.secrets.in_sql:  # the counts could spell the secret out
                fault = pc.config.document.fault(None, "no rows can be followed, since the run puts a secret into SQL")
                raise ConfigError([replace(fault, refused=True)])
    mask = pc.secrets.mask
    steps = [{"job": mask(step.job), "name": mask(step.step), "rows": step.rows} for step in found]
    described = [describe_fault(fault, task.file, mask) for fault in faults]
    return _report_fields(found, pc.secrets) | {"steps": steps, "faults": described}


def diff(pc: PipelineContext, task: Task) -> dict[str, Any]:
    with task_confinement(pc, task):
        return _report_fields(pc.diff(task.input, key=task.key), pc.secrets)


def _report_fields(report: Report, secrets: Secrets) -> dict[str, Any]:
    """Return the headings, lines and tables that the terminal would show."""
    mask, blocks = partial(mask_text, secrets=secrets), list[dict[str, object]]()
    for block in report.blocks():
        if isinstance(block, Grid):
            header, *rows = (list(map(mask, row)) for row in (block.header, *block.rows))
            blocks.append({"header": header, "rows": rows, "numbers": list(block.numbers)})
        else:
            blocks.append({"heading" if isinstance(block, Heading) else "text": mask(block)})
    return {"blocks": blocks, "caveats": list(map(mask, report.caveats()))}


def preview(pc: PipelineContext, task: Task) -> dict[str, Any]:
    job, step = _chosen_step(pc.config, task)
    options = keyfilter(("foreach", "per").__contains__, job.options)
    truncated = replace(job, steps=job.steps[: job.steps.index(step) + 1], options=options)
    messages = Messages()
    with task_confinement(pc, task), messages.collecting():
        compute = _after_finally if job is pc.config.finally_ else _after_job
        found = compute(pc, task, truncated)
    logged = list(unique(messages.masked(pc.secrets), itemgetter("text")))  # a preview checks more than once
    if not found:
        reason = "\n".join(["the run stops before it reaches this step", *(message["text"] for message in logged[-1:])])
        raise ConfigError([pc.config.document_of(step).fault(step.line, reason)])
    return head_fields(found[-1], pc.secrets) | ({"messages": logged} if logged else {})


def _chosen_step(config: Config, task: Task) -> tuple[JobSpec, StepSpec]:
    steps, line = _steps(config), task.line
    if task.step is not None:
        found = steps[task.step : task.step + 1]
    else:
        here = [(job, step) for job, step in steps if job.file == config.document.file]
        in_job = [(job, step) for job, step in here if (job.line or 0) <= line <= (job.last_line or job.line or 0)]
        found = [(job, step) for job, step in in_job if (step.line or 0) <= line] or in_job
    if not found:
        place = f"is at line {line}" if task.step is None else f"has the number {task.step}"
        raise ConfigError(config.faults or [config.document.fault(None, f"no step of the pipeline {place}")])
    return found[-1]


def _test_of(config: Config, job: str, task: Task, secrets: Secrets) -> PipelineTest:
    test = PipelineTest(config, TestSpec("preview", None, job, {}, task.environment, task.input, None, {}))
    test.pc.host.secrets = secrets
    return test


def _after_job(pc: PipelineContext, task: Task, job: JobSpec) -> list[object]:
    """Return the head of the job's result in a list, which is empty if the run does not get there."""
    config = replace(pc.config, jobs=tuple(job if other.id == job.id else other for other in pc.config.jobs))
    test = _test_of(config, job.name, task, pc.secrets)
    test.pc.keep = Keep(every_result=bool(config.flow), rows_of_last=PREVIEW_ROWS + 1)
    with test.prepared(), TemporaryDirectory(prefix="pipecfg-preview-") as scratch:
        if _needs_loaded_tables(test.pc.compile(task.input), job):
            test.pc.hook(rehearsal := Rehearsal(Path(scratch).resolve(), makes_all=False))
            test.pc.host = replace(test.pc.host, substitute=rehearsal.substitute, keeps_state=True, moves_marks=False)
        results = test.execute()
        return [collect_head(results[job.name], PREVIEW_ROWS)] if job.name in results else []


def _needs_loaded_tables(pipeline: CompiledPipeline, job: JobSpec) -> bool:
    """Return whether the job's rows may come from a change to a database, which a test's stand-ins leave out."""
    steps = (step for step in pipeline.steps() if step.spec.job != job.name or step.spec.name == "replicate")
    return any(place.kind == "database" and place.writes for step in steps for place in step.locations)


def _after_finally(pc: PipelineContext, task: Task, job: JobSpec) -> list[object]:
    """As `_after_job`. All jobs run first, and `finally` stores no result, so its last step is watched."""
    if not pc.config.jobs:
        raise ConfigError(pc.config.faults)
    test, found = _test_of(pc.config, pc.config.jobs[-1].name, task, pc.secrets), []

    def after_step(event: Event) -> None:
        if event.spec.id == job.steps[-1].id:
            found.append(collect_head(event.raw, PREVIEW_ROWS))

    test.pc.keep = Keep(every_result=False, rows_of_last=0)
    test.pc.hook(SimpleNamespace(after_step=after_step))
    with test.prepared():
        test.pc.config = replace(pc.config, finally_=job)
        test.pc.execute(task.input)
    return found
