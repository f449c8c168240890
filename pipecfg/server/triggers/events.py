"""The trigger `event`."""

from pipecfg.errors import PipelineError
from pipecfg.server.problems import Problem
from pipecfg.server.triggers.starting import Depth, Starter, not_started, runaway, triggered_by


def deliver(starter: Starter, name: str, data: object, depth: int) -> None:
    cause = Depth.of(depth)
    for pipeline, trigger in triggered_by(starter.service, "event", name):
        if pipeline.config.faults:
            not_started(pipeline, trigger, "it has faults")
        elif (deeper := cause.deeper()) is None:
            not_started(pipeline, trigger, runaway())
        else:
            try:
                starter.start(pipeline, trigger, deeper, data)
            except (Problem, PipelineError) as error:
                not_started(pipeline, trigger, error)
