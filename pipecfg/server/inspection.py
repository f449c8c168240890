"""The worker's actions for an editor: a config's faults and columns, its graph, and the rows after a step."""

import json
import re
from dataclasses import asdict, replace
from typing import Any

from toolz import keyfilter

from pipecfg.bind.registry import Registry
from pipecfg.context import PipelineContext
from pipecfg.errors import ConfigError
from pipecfg.protocols import Table
from pipecfg.run.runner import Keep
from pipecfg.server.masking import mask_frame, to_masked_json
from pipecfg.server.result_files import TableHead, collect_head, column_types, json_page
from pipecfg.server.settings import PREVIEW_ROWS
from pipecfg.server.task_context import task_confinement
from pipecfg.server.tasks import Task
from pipecfg.spec.model import Config, TestSpec
from pipecfg.testing.runner import PipelineTest
from pipecfg.views.graph.builder import build_graph
from pipecfg.views.graph.dot import draw
from pipecfg.views.reference import describe_strategy


def check(pc: PipelineContext, task: Task) -> dict[str, Any]:
    mask = pc.secrets.mask

    def columns(value: object) -> dict[str, str] | None:
        if not isinstance(value, Table) or value.open:
            return None
        return {mask(name): kind for name, kind in value.type_names().items()}

    file = pc.config.document.file
    steps, results = [], dict[str, object]()
    with task_confinement(pc, task):
        pipeline = pc.compile(with_tests=True)
        for job in pipeline.all_jobs:
            before = None
            for each in job.steps if job.spec.file == file else ():
                step, after = each.spec, columns(each.output)
                position = {
                    "job": mask(step.job),
                    "name": mask(step.name),
                    "line": step.line,
                    "last_line": step.last_line,
                }
                steps.append(position | {"columns_in": before, "columns_out": after})
                before = after
            results |= {mask(name): columns(value) for name, value in job.stores.items()}
    found = [each.seen_from(file) for each in ConfigError([*pipeline.faults, *pipeline.missing]).faults]
    faults = [asdict(each) | {"message": mask(each.message), "text": mask(each.text)} for each in found]
    return {"faults": faults, "steps": steps, "results": results}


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
    for argument in (argument for each in found for argument in each["arguments"]):
        argument["default"] = None
    return {"strategies": json.loads(json.dumps(found, default=str))}


def graph(pc: PipelineContext, task: Task) -> dict[str, Any]:
    with task_confinement(pc, task):
        model = build_graph(pc.outline(), pc.secrets.mask)
    for row in (row for node in model.nodes for row in node.rows if row.step.file == pc.config.document.file):
        row.link = f"line:{row.step.line}"
    svg = draw(model, "svg").decode()
    svg = re.sub(r'<a xlink:href="line:(\d+)"[^>]*>', r'<a data-line="\1">', svg[svg.index("<svg") :])
    return {"svg": svg}


def preview(pc: PipelineContext, task: Task) -> dict[str, Any]:
    config, job = _truncate_at(task.line, pc.config)
    test = PipelineTest(config, TestSpec("preview", None, job, {}, {}, None, None, {}))
    test.pc.host.secrets = pc.secrets
    test.pc.keep = Keep(every_result=bool(config.flow), rows_of_last=PREVIEW_ROWS + 1)
    with task_confinement(pc, task), test.prepared():
        results = test.execute()
        if job not in results:
            raise ConfigError([config.document.fault(task.line, "the run stops before it reaches this step")])
        result = collect_head(results[job], PREVIEW_ROWS)
    if not isinstance(result, TableHead):
        return {"value": to_masked_json(result, pc.secrets)}
    frame = mask_frame(result.frame, pc.secrets)
    rows, count = json_page(frame)
    return {"columns": column_types(frame), "rows": rows, "truncated": count != result.total}


def _truncate_at(line: int, config: Config) -> tuple[Config, str]:
    """Return the config in which the step at this line ends its job, and that job's name."""
    for job in config.jobs:
        if job.file == config.document.file and job.line and job.line <= line <= (job.last_line or job.line):
            steps = tuple(step for step in job.steps if (step.line or 0) <= line) or job.steps
            truncated = replace(job, steps=steps, options=keyfilter(("foreach", "per").__contains__, job.options))
            return replace(config, jobs=tuple(truncated if each is job else each for each in config.jobs)), job.name
    raise ConfigError(config.faults or [config.document.fault(None, f"no step of the pipeline is at line {line}")])
