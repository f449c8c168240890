"""`pipecfg run --watch`."""

import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

import click

from pipecfg.bind.pipeline import CompiledPipeline
from pipecfg.bind.user_modules import UserModules
from pipecfg.cli import print_failures
from pipecfg.context import PipelineContext
from pipecfg.errors import ConfigError, PipelineError, StepError
from pipecfg.run.events import Event
from pipecfg.spec.model import Config
from pipecfg.state.cache.digests import Uncacheable
from pipecfg.state.cache.reads import WRITTEN, Recording, expand_path
from pipecfg.storage.locations import FileStamp
from pipecfg.storage.state_folder import home_of
from pipecfg.text import escape_unprintable

_DATABASE_FILE = re.compile(r"(?:sqlite|duckdb)(?:\+\w+)?:///([^?]+)")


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
        for location in (place for place in step.locations if not place.writes and place.text != "*"):
            in_file = _DATABASE_FILE.match(location.text)
            yield Watched(unquote(in_file[1]) if in_file else location.local_text, location.folder)
        if step.spec.sql_file:
            yield Watched(step.spec.sql_file[1].file, Path.cwd())
        for value in (step.spec.arguments, *step.spec.arguments.values()):  # a SQL file that could not be read
            if (
                not step.spec.sql_file
                and isinstance(value, Mapping)
                and str(value.get("file")).lower().endswith(".sql")
            ):
                yield Watched(value["file"], pipeline.config.folder)
        for nested in step.nested:
            yield from (Watched(pattern, nested.config.folder) for pattern in nested.config.includes)
            yield from _code(UserModules(nested.config.folder, list(nested.config.modules)), nested.config)
            yield from _data(nested)


POLL_INTERVAL = 0.2  # seconds
FileStates = dict[Path, FileStamp]


class WatchLoop:
    """Runs a pipeline again whenever its config, its code or its inputs change."""

    def __init__(self, files: Iterable[Path], make_context: Callable[[], PipelineContext]) -> None:
        """`files` are the files that the command line names."""
        self._make_context, self._folder = make_context, Path.cwd()
        self._command_line_files = {Watched(str(file), self._folder) for file in files}
        self._inputs = set(self._command_line_files)
        self._written: set[Path] = set()
        self._opened: set[Watched] = set()  # in any run so far, since one that fails may open less

    def run_forever(self, run: Callable[[PipelineContext], None]) -> None:
        suspected_outputs: set[Path] = set()
        try:
            while True:
                before = self._run_once(run)
                after = self._file_states(self._inputs)
                # What changes during two runs in a row, or what a function opens, is taken for the run's own output.
                read = self._file_states(watched for watched in self._inputs if watched.is_input)
                changed = {path for path in _changed(before, after) if path in read and not self._is_output(path)}
                edited, suspected_outputs = (
                    changed - suspected_outputs,
                    changed | (suspected_outputs & _changed(before, after)),
                )
                if not edited:
                    click.echo("Watching for changes; Ctrl-C ends it.", err=True)
                    edited = self._wait_for_change(after)
                click.echo(escape_unprintable(f"\n{os.path.relpath(min(edited))} changed"), err=True)
        except KeyboardInterrupt:
            click.echo("Stopped watching.", err=True)

    def after_write(self, event: Event) -> None:
        self._written.add((self._folder / os.path.expanduser(str(event.target))).resolve())

    def _run_once(self, run: Callable[[PipelineContext], None]) -> FileStates:
        """Run the pipeline, and return the states that its files had before the run."""
        before = self._file_states(self._inputs)
        try:
            pc = self._make_context()
            self._folder, found = pc.config.folder, {*self._command_line_files, *watched_files(pc)}
            self._inputs = found | (self._inputs if pc.config.faults else set())
            before = self._file_states(self._inputs) | before
            pc.hook(self)
            self._run_and_record(run, pc)
        except StepError as error:
            print_failures(error)
        except PipelineError as error:
            click.echo("\n".join(map(escape_unprintable, str(error).split("\n"))), err=True)
        return before

    def _run_and_record(self, run: Callable[[PipelineContext], None], pc: PipelineContext) -> None:
        opened = Recording(home_of(self._folder), with_states=False)
        try:
            with opened:
                run(pc)
        finally:
            self._opened |= {Watched(path, self._folder, False) for kind, path in opened.uses if kind != WRITTEN}
            self._inputs |= self._opened

    def _wait_for_change(self, states: FileStates) -> set[Path]:
        now = states
        while True:
            time.sleep(POLL_INTERVAL)
            last, now = now, self._file_states(self._inputs)
            if now == last != states:  # whoever is writing has finished
                return _changed(states, now)

    def _is_output(self, path: Path) -> bool:
        return any(path.resolve().is_relative_to(output) for output in self._written)

    def _file_states(self, inputs: Iterable[Watched]) -> FileStates:
        states: FileStates = {}
        for text, folder, _ in inputs:
            with suppress(Uncacheable):
                for path in expand_path(text, folder, home_of(folder)):
                    with suppress(OSError):
                        if not path.is_dir():
                            states[path] = FileStamp.of(path.stat())
        return states


def _changed(before: FileStates, after: FileStates) -> set[Path]:
    return {path for path in before | after if before.get(path) != after.get(path)}
