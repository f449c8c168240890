"""Some of a flow's jobs, run without the flow."""

from dataclasses import replace

from pipecfg.check.flow import Routes
from pipecfg.spec.model import Config, JobSpec, StepSpec
from pipecfg.spec.templates import Reference


def without_flow(config: Config) -> Config:
    """A job that always follows one other starts from that one's result. The rest get the run's input."""
    if config.flow is None:
        return config
    routes, jobs = Routes(config.flow), {job.name: job for job in config.jobs}

    def fed(job: JobSpec) -> JobSpec:
        if (source := routes.only_source(job.name)) is None:
            return job
        first = StepSpec("use", job.name, job.line, job.line, shorthand=Reference(job.line, source))
        return replace(job, steps=(first, *job.steps))

    order = dict.fromkeys([*routes.order(), *jobs])
    return replace(config, jobs=tuple(fed(jobs[name]) for name in order), flow=None, has_flow=False)
