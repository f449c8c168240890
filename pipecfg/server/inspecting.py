"""What an editor asks about a config: its faults and columns, its picture, and the rows after a step."""

import json
import re
from dataclasses import asdict, replace
from typing import Any

from toolz import keyfilter

from pipecfg.bind.registry import Registry
from pipecfg.errors import ConfigError
from pipecfg.protocols import Table
from pipecfg.run.runner import Keep
from pipecfg.server.masking import masked_frame, masked_json
from pipecfg.server.packing import Rows, columns_of, held, page
from pipecfg.server.served import Served, guarded
from pipecfg.server.settings import PREVIEW_ROWS
from pipecfg.server.tasks import Task
from pipecfg.spec.model import Config, TestSpec
from pipecfg.strategies import STANDARD
from pipecfg.testing.runner import Trial
from pipecfg.views.graph.builder import build_graph
from pipecfg.views.graph.dot import draw
from pipecfg.views.reference import describe_strategy


def check(pc: Served, task: Task) -> dict[str, Any]:
    mask = pc.secrets.mask

    def columns(value: object) -> dict[str, str] | None:
        if not isinstance(value, Table) or value.open:
            return None
        return {mask(name): kind for name, kind in value.type_names().items()}

    steps, results = [], dict[str, object]()
    with guarded(pc, task):
        outline = pc.survey()
        for job in outline.jobs.values():
            before = None
            for each in job.steps:
                step, after = each.step, columns(each.output)
                place = {"job": mask(step.job), "name": mask(step.name), "line": step.line, "last_line": step.last_line}
                steps.append(place | {"columns_in": before, "columns_out": after})
                before = after
            results |= {mask(name): columns(value) for name, value in job.stores.items()}
    found = ConfigError(outline.faults).faults
    faults = [asdict(each) | {"message": mask(each.message), "text": mask(each.text)} for each in found]
    return {"faults": faults, "steps": steps, "results": results}


def outline(pc: Served, task: Task) -> dict[str, Any]:
    with guarded(pc, task):
        pc.outline()
    return {"faults": []}


def strategies(pc: Served, task: Task) -> dict[str, Any]:
    """Those of the config's one module. Their defaults are left out, since one may be a credential."""
    [module] = pc.config.modules
    with guarded(pc, task):
        registry = pc.strategies()
        names = sorted({*registry.names()} - {*Registry(STANDARD).names()})
        found: list[dict[str, Any]] = [describe_strategy(registry[name]) | {"module": module} for name in names]
    for argument in (argument for each in found for argument in each["arguments"]):
        argument["default"] = None
    return {"strategies": json.loads(json.dumps(found, default=str))}


def graph(pc: Served, task: Task) -> dict[str, Any]:
    with guarded(pc, task):
        model = build_graph(pc.config, pc.outline(), pc.secrets.mask)
    for row in (row for node in model.nodes for row in node.rows):
        row.link = f"line:{row.step.line}"
    svg = draw(model, "svg").decode()
    svg = re.sub(r'<a xlink:href="line:(\d+)"[^>]*>', r'<a data-line="\1">', svg[svg.index("<svg") :])
    return {"svg": svg}


def preview(pc: Served, task: Task) -> dict[str, Any]:
    config, job = _up_to(task.line, pc.config)
    trial = Trial(config, TestSpec("preview", None, job, {}, {}, None, None, {}))
    trial.pc = Served(config, cache=None)
    trial.pc.secrets = pc.secrets
    trial.pc.keep = Keep(every_result=bool(config.flow), rows_of_last=PREVIEW_ROWS + 1)
    with guarded(pc, task), trial.prepared() as standing_in:
        results = standing_in.execute().raw
        if job not in results:
            raise ConfigError([config.document.fault(task.line, "the run stops before it reaches this step")])
        result = held(results[job], PREVIEW_ROWS)
    if not isinstance(result, Rows):
        return {"value": masked_json(result, pc.secrets)}
    frame = masked_frame(result.frame, pc.secrets)
    rows, count = page(frame)
    return {"columns": columns_of(frame), "rows": rows, "truncated": count != result.total}


def _up_to(line: int, config: Config) -> tuple[Config, str]:
    """The config in which the step at this line ends its job, and that job's name."""
    for job in config.jobs:
        if job.line and job.line <= line <= (job.last_line or job.line):
            steps = tuple(step for step in job.steps if (step.line or 0) <= line) or job.steps
            cut = replace(job, steps=steps, options=keyfilter(("foreach", "per").__contains__, job.options))
            return replace(config, jobs=tuple(cut if each is job else each for each in config.jobs)), job.name
    raise ConfigError(config.faults or [config.document.fault(None, f"no step of the pipeline is at line {line}")])
