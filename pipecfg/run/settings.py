"""The top-level sections that hold settings. Each is validated as an argument is, by an annotation."""

import re
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, TypedDict

from pipecfg.bind.arguments import bind
from pipecfg.bind.coerce import ArgumentTypeError, coerce
from pipecfg.bind.pipeline import BoundStep
from pipecfg.bind.values import from_user, to_user
from pipecfg.errors import Refused, UsageError
from pipecfg.protocols import EngineName, EngineSettings, Validator
from pipecfg.run.failures import Attempts, OnFailure, Policy, at_least
from pipecfg.run.loops import Parallel
from pipecfg.run.state import Run, RunningStep, StepCall
from pipecfg.run.timeout import Seconds
from pipecfg.security.confinement import guard
from pipecfg.spec.model import StepSpec
from pipecfg.spec.templates import resolve


def size_in_bytes(text: str) -> int:
    """Parse a size.

    >>> size_in_bytes("1.5 GB"), size_in_bytes("512MiB")
    (1500000000, 536870912)
    """
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?) ?([MGT])(i?)B?", text, re.IGNORECASE)):
        raise UsageError(f"'{text}' is not a size such as 500MB or 2GB", text)
    return int(float(found[1]) * (1024 if found[3] else 1000) ** (2 + "MGT".index(found[2].upper())))


def _check_master(url: str) -> None:
    if not re.fullmatch(r"local(\[(\*|[1-9]\d*)(, *\d+)?\])?|local-cluster\[[\d, ]+\]|yarn|(spark|sc|k8s)://\S+", url):
        examples = "local[*], spark://HOST:PORT, sc://HOST:PORT, yarn or k8s://URL"
        raise UsageError(f"'{url}' is not a Spark master such as {examples}", url)


def _check_spark_settings(settings: dict[str, object]) -> None:
    for name in settings:
        if not name.startswith("spark."):
            raise UsageError(f"'{name}' is not a Spark setting, whose names start with 'spark.'", name)


class Execution(TypedDict, total=False):
    """Settings of the whole run."""

    engine: EngineName
    master: Annotated[str, Validator(_check_master)]
    spark: Annotated[dict[str, bool | int | float | str], Validator(_check_spark_settings)]
    memory: Annotated[str, Validator(size_in_bytes)]
    timeout: Seconds
    max_retries: Annotated[int, at_least(0, "'max_retries'")]
    parallel: Parallel
    keep_going: bool


class ErrorHandling(TypedDict, total=False):
    """The default `on_failure` and `retry` of your own strategies."""

    on_step_failure: OnFailure
    retry_policy: Attempts | Policy


SECTIONS: dict[str, Any] = {"execution": Execution, "error_handling": ErrorHandling}


def read_section(run: Run, name: str) -> Any:
    """Return a section's settings, which are empty if the config lacks it."""
    if name not in run.config.sections:
        return {}
    value = resolve(run.config.sections[name].shorthand, run.environment.scope({}))
    try:
        return coerce(value, SECTIONS[name], run.config.folder.joinpath, from_user)
    except ArgumentTypeError as error:
        error.reword(f"'{name}' {error}")
        raise


def apply_execution(run: Run) -> dict[str, object]:
    """Give the run its engine and its memory budget, and return the options of the run as a whole."""
    execution, imposed = read_section(run, "execution"), run.host.engine or EngineSettings()
    name = imposed.name if run.host.engine else execution.get("engine", imposed.name)
    if name != EngineSettings().name and guard().confines:  # its processes are beyond the guard's reach
        raise Refused(f"a confined pipeline cannot use the engine '{name}'", name)
    settings = imposed.settings or tuple(sorted(execution.get("spark", {}).items()))
    run.pending.engine = EngineSettings(name, imposed.master or execution.get("master"), settings)
    run.pending.memory = size_in_bytes(execution["memory"]) if "memory" in execution else None
    retries = execution.get("max_retries")
    options = {name: execution.get(name) for name in ("timeout", "parallel", "keep_going")}
    return options | {"retry": retries + 1 if retries else None}


def default_options(run: Run) -> dict[str, object]:
    """Return the options that `error_handling` gives to plain functions."""
    handling = read_section(run, "error_handling")
    options = {"on_failure": handling.get("on_step_failure"), "retry": handling.get("retry_policy")}
    return {name: value for name, value in options.items() if value not in (None, "stop")}


def bind_resource(run: Run, spec: StepSpec) -> Callable[[], object]:
    """Return what opens a resource. It is declared like a step, with its type in the place of a strategy."""
    binding = bind(run.registry.resource_type(spec.name), spec, opens_job=False)
    if binding.errors:
        raise binding.errors[0]
    context = RunningStep(StepCall(run, BoundStep(spec), None))
    arguments = to_user(binding.resolve_arguments(run.environment.scope({}), context))
    return partial(binding.strategy.call, None, arguments, context)
