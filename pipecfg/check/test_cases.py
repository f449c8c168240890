"""What the names under a test's `given` stand for: jobs, or places that steps read."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from pipecfg.bind.arguments import bind
from pipecfg.bind.registry import Registry
from pipecfg.bind.scope import Environment
from pipecfg.errors import Fault, UsageError
from pipecfg.protocols import UnknownUntilRun
from pipecfg.security.redaction import Secrets
from pipecfg.spec.model import Config, StepSpec, TestSpec
from pipecfg.spec.scalars import as_text
from pipecfg.spec.templates import resolve


def places_read(config: Config, registry: Registry, case: TestSpec) -> Iterator[tuple[StepSpec, str | None]]:
    """Each step that may read, with its path or database table; None if only the run can tell."""
    scope = Environment(config.environment, case.environment, Secrets()).scope({})
    for step in (step for job in config.jobs for step in job.steps):
        try:
            if step.name == "run_pipeline":
                yield step, None
            if not (strategy := registry[step.name]).traits.reads:
                continue
            arguments = bind(strategy, step, opens_job=False).arguments
            if "query" not in arguments:
                place = resolve(arguments.get(strategy.traits.reads) or arguments.get("table"), scope)
                yield step, None if place is None else as_text(place)
        except (UsageError, UnknownUntilRun):  # if it is a fault, the checker reports it
            yield step, None


def given_for(place: str, config: Config, case: TestSpec) -> str | None:
    """The name under which the test gives this place. A job's name always means the job."""
    jobs, meant = {job.name for job in config.jobs}, located(place, config.folder)
    return next((name for name in case.given if name not in jobs and located(name, config.folder) == meant), None)


def located(place: str, folder: Path) -> str:
    return place if "://" in place else os.path.realpath(folder / os.path.expanduser(place))


def given_faults(config: Config, registry: Registry) -> list[Fault]:
    faults = []
    jobs = [job.name for job in config.jobs]
    for case in config.tests:
        places = [place for _, place in places_read(config, registry, case)]
        known = [place for place in places if place]
        matched = {given_for(place, config, case) for place in known}
        for name, rows in case.given.items():
            if name in jobs:
                continue
            if name not in matched and None not in places:
                faults.append(unmatched(name, config, case, known))
            elif not isinstance(rows, list) or not all(isinstance(row, Mapping) for row in rows):
                message = f"'{name}' must be given as a list of rows, such as [{{id: 1}}, {{id: 2}}]"
                faults.append(config.document.fault(case.lines[name], message))
    return faults


def unmatched(name: str, config: Config, case: TestSpec, places: list[str]) -> Fault:
    names = [*(job.name for job in config.jobs), *places]
    mistake = UsageError(f"'{name}' is given, but it is no job, and no step reads it", name, names)
    return config.document.fault(case.lines[name], str(mistake))
