"""Create a task's `PipelineContext`, and apply the confinement that it runs under."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from threading import local
from typing import Any, ClassVar, get_args

from pipecfg.bind.registry import Registry
from pipecfg.bind.scope import Unknown
from pipecfg.bind.values import is_lazy
from pipecfg.check.checker import check
from pipecfg.check.outline import Outline
from pipecfg.check.test_cases import given_faults
from pipecfg.context import PipelineContext
from pipecfg.errors import UsageError
from pipecfg.security.confinement import Confinement, confine_saved_configs, confined
from pipecfg.security.confinement.grants import with_grants
from pipecfg.server.tasks import Task
from pipecfg.server.trust import SavedConfigs
from pipecfg.spec.document import Document
from pipecfg.spec.load import load, load_text
from pipecfg.spec.model import Config, JobSpec, StepSpec
from pipecfg.state.home import home_of
from pipecfg.strategies import STANDARD

_nested_config = local()  # `lines`: those of the config that this thread is about to run as a step


class ServerContext(PipelineContext):
    """The context of a task in a worker. The configs that it runs as steps get this class too."""

    has_loaded_user_code: ClassVar[bool] = False  # in this process

    def __init__(self, *arguments: Any, **options: Any) -> None:
        expected_lines = vars(_nested_config).pop("lines", None)
        super().__init__(*arguments, **options)
        # Otherwise a saved text would get the trust of the old one.
        if expected_lines not in (None, self.config.document.lines):
            raise UsageError(f"{self.config.document.file} was changed just as it started: run this again")
        ServerContext.has_loaded_user_code |= bool(self.config.modules)

    def check_with_faults(self) -> Outline:
        """Check the config, and return the outline with its faults instead of raising them."""
        faults = given_faults(self.config, self.strategies())
        with self._modules.importable():
            outline = check(self._new_session(), Unknown())
        outline.faults += [*faults, *(fault for job in outline.jobs.values() for fault in job.lacks)]
        return outline


def create_context(task: Task) -> ServerContext:
    folder = task.confinement.folder
    if task.strategy is not None:
        return ServerContext(_config_for_call(task.strategy, task), history=task.id, cache=None)
    if task.text is not None:
        return ServerContext(load_text(task.text, task.file, folder), history=task.id, cache=None)
    return ServerContext(task.file, environment=task.environment, history=task.id)


@contextmanager
def task_confinement(pc: ServerContext, task: Task) -> Iterator[None]:
    """Confine the block as far as the task needs.

    Trust depends on the text that was loaded, so saving the file meanwhile changes nothing.
    """
    saved = SavedConfigs(home_of(task.confinement.folder))

    def is_saved(path: Path) -> bool:
        config = load(path)
        _nested_config.lines = config.document.lines
        return config in saved

    is_file = task.text is None and task.strategy is None
    confinement: Confinement | None = task.confinement
    with confine_saved_configs(is_saved, task.confinement):
        if pc.config not in saved if is_file else task.trusted:
            has_client_values = task.from_http and (task.environment or task.input is not None)
            confinement = with_grants(task.confinement, pc) if has_client_values else None
        with confined(confinement) if confinement else nullcontext():
            yield


def _config_for_call(name: str, task: Task) -> Config:
    """Return a config that calls one strategy.

    A posted file is read first, if the strategy is `read` or a standard one that takes a table.
    """
    steps = [StepSpec(name, "main", None, None, arguments=dict(list(task.arguments.items())))]
    if len(task.input_files) == 1 and name in STANDARD:
        [file] = task.input_files
        if name == "read" and "database" not in task.arguments:
            steps = [replace(steps[0], arguments={"path": file, **steps[0].arguments})]
        elif (input := Registry(STANDARD)[name].input) and any(map(is_lazy, get_args(input.annotation | None))):
            steps.insert(0, StepSpec("read", "main", None, None, arguments={"path": file}))
    job, modules = JobSpec("main", "main", None, None, steps=tuple(steps)), {task.module: None} if task.module else {}
    return Config(Document(task.file), task.confinement.folder, jobs=(job,), modules=modules)
