"""The files that a pipeline may read, for `--watch`."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pipecfg.bind.pipeline import CompiledPipeline
from pipecfg.bind.user_modules import UserModules
from pipecfg.context import PipelineContext
from pipecfg.errors import ConfigError
from pipecfg.spec.model import Config


class Watched(NamedTuple):
    text: str  # a file, a folder or a glob
    folder: Path
    is_input: bool = True  # or else a function was seen to open it


def watched_files(pc: PipelineContext) -> Iterator[Watched]:
    yield from (Watched(pattern, pc.config.folder) for pattern in pc.config.includes)
    with suppress(ConfigError):  # a module cannot be imported, which the run reports
        yield from _data(pc.compile())
    with pc.inspection() as run:  # which also knows the modules that have been imported from deeper folders
        yield from _code(run.modules, pc.config)


def _code(modules: UserModules, config: Config) -> Iterator[Watched]:
    return (Watched(file, config.folder) for file in modules.files())


def _data(pipeline: CompiledPipeline) -> Iterator[Watched]:
    for step in (step for step in pipeline.steps() if step.binding):
        for location in (each for each in step.locations if not each.writes and each.text != "*"):
            yield Watched(location.text, location.folder)
        if step.spec.sql_file:
            yield Watched(step.spec.sql_file[1].file, Path.cwd())
        for each in (step.spec.arguments, *step.spec.arguments.values()):  # a SQL file that could not be read
            if not step.spec.sql_file and isinstance(each, Mapping) and str(each.get("file")).lower().endswith(".sql"):
                yield Watched(each["file"], pipeline.config.folder)
        for nested in step.nested:
            yield from (Watched(pattern, nested.config.folder) for pattern in nested.config.includes)
            yield from _code(UserModules(nested.config.folder, list(nested.config.modules)), nested.config)
            yield from _data(nested)
