"""The top-level sections that hold settings. Each is validated as an argument is, by an annotation."""

import re
from typing import Annotated, Any, TypedDict

from pipecfg.bind.arguments import bind
from pipecfg.bind.coerce import ArgumentTypeError, coerce
from pipecfg.bind.signature import Strategy
from pipecfg.bind.values import from_user, to_user
from pipecfg.errors import Refused, UsageError
from pipecfg.protocols import Engine, EngineName, Validator
from pipecfg.run.call import Call
from pipecfg.run.options.retry import Attempts, OnFailure, Policy, at_least
from pipecfg.run.options.timeout import Seconds
from pipecfg.run.state import Run
from pipecfg.run.step_context import RunningStep
from pipecfg.security.confinement import guard
from pipecfg.spec.model import StepSpec
from pipecfg.spec.templates import resolve


def size_in_bytes(text: str) -> int:
    """
    >>> size_in_bytes("1.5 GB"), size_in_bytes("512MiB")
    (1500000000, 536870912)
    """
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?) ?([MGT])(i?)B?", text, re.IGNORECASE)):
        raise UsageError(f"'{text}' is not a size such as 500MB or 2GB", text)
    return int(float(found[1]) * (1024 if found[3] else 1000) ** (2 + "MGT".index(found[2].upper())))


def _master(url: str) -> None:
    if not re.fullmatch(r"local(\[(\*|[1-9]\d*)(, *\d+)?\])?|local-cluster\[[\d, ]+\]|yarn|(spark|k8s)://\S+", url):
        raise UsageError(f"'{url}' is not a Spark master such as local[*], spark://HOST:PORT, yarn or k8s://URL", url)


def _spark_settings(settings: dict[str, object]) -> None:
    for name in settings:
        if not name.startswith("spark."):
            raise UsageError(f"'{name}' is not a Spark setting, whose names start with 'spark.'", name)


class Execution(TypedDict, total=False):
    """Settings of the whole run."""

    engine: EngineName
    master: Annotated[str, Validator(_master)]
    spark: Annotated[dict[str, bool | int | float | str], Validator(_spark_settings)]
    memory: Annotated[str, Validator(size_in_bytes)]
    timeout: Seconds
    max_retries: Annotated[int, at_least(0, "'max_retries'")]


class ErrorHandling(TypedDict, total=False):
    """The default `on_failure` and `retry` of your own strategies."""

    on_step_failure: OnFailure
    retry_policy: Attempts | Policy


SECTIONS: dict[str, Any] = {"execution": Execution, "error_handling": ErrorHandling}


def section(session: Run, name: str) -> Any:
    """Its settings; empty if the config has none."""
    if name not in session.config.sections:
        return {}
    value = resolve(session.config.sections[name].shorthand, session.environment.scope({}))
    try:
        return coerce(value, SECTIONS[name], session.config.folder.joinpath, from_user)
    except ArgumentTypeError as misfit:
        misfit.args = (f"'{name}' {misfit}",)
        raise


def choose_engine(session: Run) -> None:
    execution, imposed = section(session, "execution"), session.engine or Engine()
    name = imposed.name if session.engine else execution.get("engine", imposed.name)
    if name != Engine().name and guard().confines:  # its processes are beyond the guard's reach
        raise Refused(f"a confined pipeline cannot use the engine '{name}'", name)
    settings = imposed.settings or tuple(sorted(execution.get("spark", {}).items()))
    session.pending.engine = Engine(name, imposed.master or execution.get("master"), settings)


def defaults(session: Run) -> dict[str, object]:
    """The options that `error_handling` gives to the user's own strategies."""
    handling = section(session, "error_handling")
    options = {"on_failure": handling.get("on_step_failure"), "retry": handling.get("retry_policy")}
    return {name: value for name, value in options.items() if value not in (None, "stop")}


def resource_arguments(session: Run, spec: StepSpec) -> tuple[Strategy, dict[str, object], RunningStep]:
    """A resource is declared like a step, with its type in the place of a strategy."""
    kind = session.registry.resource_type(spec.name)
    binding, context = bind(kind, spec, opens_job=False), RunningStep(Call(session, spec, None))
    for mistake in binding.mistakes:
        raise mistake
    return kind, to_user(binding.prepared_arguments(session.environment.scope({}), context)), context


def open_resource(session: Run, spec: StepSpec) -> object:
    kind, arguments, context = resource_arguments(session, spec)
    return kind.call(None, arguments, context)
