"""The files that a pipeline may read, for `--watch`."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pipecfg.bind.pipeline import BoundStep, CompiledPipeline
from pipecfg.bind.user_modules import UserModules
from pipecfg.context import PipelineContext
from pipecfg.errors import ConfigError
from pipecfg.protocols import Table
from pipecfg.spec.model import Config
from pipecfg.state.cache.digests import Uncacheable
from pipecfg.state.cache.fingerprint import Fingerprint


class Watched(NamedTuple):
    text: str  # a file, a folder or a glob
    folder: Path
    is_input: bool = True  # or else a function names it, perhaps to write it


def watched_files(pc: PipelineContext) -> Iterator[Watched]:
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
        for nested in step.nested:
            yield from _code(UserModules(nested.config.folder, list(nested.config.modules)), nested.config)
            yield from _data(nested)
        if not step.strategy.traits.declared:
            folder = pipeline.config.folder
            yield from (Watched(text, start, False) for text in _texts(step, folder) for start in {folder, Path.cwd()})


def _texts(step: BoundStep, folder: Path) -> list[str]:
    """Return the texts among a function's arguments and in its code, any of which may name a file."""
    assert step.binding
    found, values = Fingerprint(), (each for each in step.arguments.values() if not isinstance(each, Table))
    for part in (step.strategy.function, step.binding.input, step.options.get("foreach"), *values):
        with suppress(Uncacheable):
            found(part)
    return [text for text in found.texts if any(map(str.isalnum, text)) and not folder.is_relative_to(text)]
