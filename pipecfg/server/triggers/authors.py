"""Which run wrote a file, as far as the history tells."""

import os
from datetime import datetime
from functools import cache
from pathlib import Path

from pipecfg.server.service import Pipeline
from pipecfg.server.triggers.starting import Depth, Started, Starter
from pipecfg.state.history.runs import History

SLACK = 0.02  # seconds: files are stamped by a coarser clock


class Authors:
    """For one look at a pipeline's files."""

    def __init__(self, starter: Starter, pipeline: Pipeline) -> None:
        self._folder, self._recent = pipeline.config.folder, list(starter.recent)
        self._history = History(self._folder)
        self._own = [
            (run["id"], datetime.fromisoformat(run["started"]).timestamp(), run["seconds"] or 0)
            for run in self._history.runs(pipeline.path.name, limit=100)
        ]
        self._outputs = cache(self._read_outputs)

    def is_own_output(self, name: str, arrived: float) -> bool:
        return any(
            self._wrote(id, name) for id, start, seconds in self._own if _within(arrived, start, start + seconds)
        )

    def cause(self, name: str, arrived: float) -> Depth | None:
        """The depth of the deepest triggered run that may have written it."""
        meanwhile = (run for run in self._recent if _within(arrived, run.start, run.end))
        return max((run.depth for run in meanwhile if self._wrote(run.id, name) or self._untold(run)), default=None)

    def _wrote(self, id: int, name: str) -> bool:
        path = Path(os.path.realpath(self._folder / name))
        return not (self._outputs(id) or set()).isdisjoint((path, *path.parents))

    def _untold(self, run: Started) -> bool:
        """Whether it may have written files that its record does not name."""
        config, outputs = run.pipeline.config, self._outputs(run.id)
        steps = (step for job in (*config.jobs, config.finally_) if job for step in job.steps)
        if config.modules or config.resources or any(step.name == "run_pipeline" for step in steps):
            return True
        return outputs is None or not all(map(os.path.exists, outputs))  # such as a table in a database

    def _read_outputs(self, id: int) -> set[Path] | None:
        run = self._history.run(id)
        if not run or run["seconds"] is None:
            return None
        targets = [each["target"] for each in run["files"] if each["verb"] == "wrote"]
        outputs = {Path(os.path.realpath(self._folder / os.path.expanduser(each))) for each in targets}
        return None if run["left_out"].get("files") else outputs


def _within(moment: float, start: float, end: float) -> bool:
    return start - SLACK <= moment <= end + SLACK
