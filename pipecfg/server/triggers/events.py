"""The trigger `event`."""

from pipecfg.errors import PipelineError
from pipecfg.server.errors import ApiError
from pipecfg.server.triggers.launcher import (
    ChainDepth,
    Launcher,
    cycle_message,
    log_not_started,
    pipelines_triggered_by,
)


def dispatch_event(launcher: Launcher, name: str, data: object, depth: int) -> None:
    """Start each pipeline that listens for the event."""
    parent_depth = ChainDepth.of(depth)
    for pipeline, trigger in pipelines_triggered_by(launcher.service, "event", name):
        if pipeline.config.faults:
            log_not_started(pipeline, trigger, "it has faults")
        elif (child_depth := parent_depth.child()) is None:
            log_not_started(pipeline, trigger, cycle_message())
        else:
            try:
                launcher.start(pipeline, trigger, child_depth, data)
            except (ApiError, PipelineError) as error:
                log_not_started(pipeline, trigger, error)
