"""Create a task's `PipelineContext`, and apply the confinement that it runs under."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from inspect import Parameter
from typing import Any, get_args

from pipecfg.bind.registry import Registry
from pipecfg.bind.values import is_lazy
from pipecfg.context import PipelineContext
from pipecfg.security.confinement import Confinement, confine_saved_configs, confined
from pipecfg.security.confinement.rules import with_grants
from pipecfg.server.pipelines import SavedConfigs
from pipecfg.server.settings import Task
from pipecfg.spec.document import Document
from pipecfg.spec.load import load_text
from pipecfg.spec.model import Config, JobSpec, StepSpec
from pipecfg.spec.templates import ContextReference
from pipecfg.storage.state_folder import home_of
from pipecfg.strategies import STANDARD


class UserCode:
    loaded = False  # in this process, by any task


def create_context(task: Task) -> PipelineContext:
    folder, is_file = task.confinement.folder, task.text is None and task.strategy is None
    if task.strategy is not None:
        pc = PipelineContext(config_for_call(task.strategy, task), history=task.id)
    elif task.text is not None:
        pc = PipelineContext(load_text(task.text, task.file, folder), environment=task.environment, history=task.id)
    else:
        pc = PipelineContext(task.file, environment=task.environment, history=task.id)
        pc.reloads_from = None  # trust is given to the text that was loaded
    if not is_file:
        pc.host.new_cache = None
    UserCode.loaded |= bool(pc.config.modules)
    return pc


@contextmanager
def task_confinement(pc: PipelineContext, task: Task) -> Iterator[None]:
    """Confine the block as far as the task needs.

    Trust depends on the text that was loaded, so saving the file meanwhile changes nothing.
    """
    saved = SavedConfigs(home_of(task.confinement.folder))

    def is_saved(config: Config) -> bool:
        UserCode.loaded |= bool(config.modules)
        return config in saved

    is_file = task.text is None and task.strategy is None
    confinement: Confinement | None = task.confinement
    with confine_saved_configs(is_saved, task.confinement):
        if pc.config not in saved if is_file else task.trusted:
            has_client_values = task.from_http and (task.environment or task.where or task.input is not None)
            confinement = with_grants(task.confinement, pc) if has_client_values else None
        with confined(confinement) if confinement else nullcontext():
            yield


def config_for_call(name: str, task: Task) -> Config:
    """Return a config that calls one strategy.

    A posted file is read first, if the strategy is `read` or a standard one that takes a table, or if the task asks
    for a table. So is each file that is named in place of another table.
    """

    def job(name: str, *steps: StepSpec) -> JobSpec:
        return JobSpec(name, name, None, None).with_steps(steps)

    def read(file: str, job: str) -> StepSpec:
        return StepSpec("read", job, None, None, arguments={"path": file})

    files = table_files(name, task.arguments)
    arguments: dict[Any, object] = {**task.arguments, **{key: ContextReference(None, key) for key in files}}
    steps = [StepSpec(name, "main", None, None, arguments=arguments)]
    if len(task.input_files) == 1:
        [file] = task.input_files
        if name == "read" and "database" not in arguments:
            steps = [replace(steps[0], arguments={"path": file, **arguments})]
        elif task.as_table or (name in STANDARD and _takes_table(Registry()[name].input)):
            steps.insert(0, read(file, "main"))
    jobs = (*(job(key, read(file, key)) for key, file in files.items()), job("main", *steps))
    return Config(
        Document(task.file), task.confinement.folder, jobs=jobs, modules={task.module: None} if task.module else {}
    )


def table_files(name: str, arguments: Mapping[str, object]) -> dict[str, str]:
    """Return the arguments of a standard strategy's call that name a file in place of a table."""
    parameters = Registry()[name].parameters if name in STANDARD else {}
    return {key: text for key, text in arguments.items() if isinstance(text, str) and _takes_table(parameters.get(key))}


def _takes_table(parameter: Parameter | None) -> bool:
    return bool(parameter and any(map(is_lazy, get_args(parameter.annotation | None))))
