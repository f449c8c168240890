"""The files that a pipeline may read, as far as its config and code tell."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pipecfg.bind.arguments import bind
from pipecfg.errors import PipelineError
from pipecfg.run.state import Run
from pipecfg.spec.model import StepSpec
from pipecfg.spec.templates import Placeholder, Resource, Template, resolve
from pipecfg.state.cache.digests import Uncacheable
from pipecfg.state.cache.fingerprint import Fingerprint


class Input(NamedTuple):
    text: str  # a file, a folder or a glob
    folder: Path
    by: str | None  # the standard strategy that reads it; None if a function names it, perhaps to write it


def inputs_of(session: Run) -> Iterator[Input]:
    config = session.config
    for job in (*config.jobs, *filter(None, [config.finally_])):
        items = list(_texts(job.options.get("foreach"), session))
        for step in job.steps:
            with suppress(PipelineError):  # it has a fault, which the run reports
                yield from _of_step(step, [*items, *_texts(step.options.get("foreach"), session)], session)


def _of_step(step: StepSpec, items: list[str], session: Run) -> Iterator[Input]:
    strategy, folder = session.registry[step.name], session.config.folder
    if strategy.standard:
        if strategy.traits.reads or step.name == "run_pipeline":
            arguments = bind(strategy, step, opens_job=False).arguments
            texts = [*_texts([arguments.get("path"), arguments.get("database")], session), *items]
            yield from (Input(text, folder, step.name) for text in texts)
        return
    code = Fingerprint()
    with suppress(Uncacheable):
        code(strategy.function)
    named = [text for text in code.texts if any(map(str.isalnum, text)) and not folder.is_relative_to(text)]
    for text in (*_texts([step.shorthand, *step.arguments.values()], session), *items, *named):
        yield from (Input(text, start, None) for start in {folder, Path.cwd()})


def _texts(value: object, session: Run) -> Iterator[str]:
    if isinstance(value, Placeholder) and not isinstance(value, Resource):
        try:
            value = resolve(value, session.environment.scope({}))
        except PipelineError:  # only the run can tell, so it may be any file of that shape
            value = "*".join(value.pieces) if isinstance(value, Template) and any(value.pieces) else None
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item, session)
