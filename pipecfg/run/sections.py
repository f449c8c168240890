"""The top-level sections that hold settings. Each is validated as an argument is, by an annotation."""

import re
from typing import Annotated, Any, TypedDict

from pipecfg.errors import Mistake
from pipecfg.protocols import Verified
from pipecfg.run.binding import bind
from pipecfg.run.call import Call
from pipecfg.run.conform import Misfit, conform
from pipecfg.run.options.failing import Attempts, OnFailure, Policy, at_least
from pipecfg.run.options.timing import Seconds
from pipecfg.run.running import RunningStep
from pipecfg.run.session import Session
from pipecfg.run.strategy import Strategy
from pipecfg.run.values import given, taken
from pipecfg.spec.model import Step
from pipecfg.spec.templates import resolve


def size_in_bytes(text: str) -> int:
    """
    >>> size_in_bytes("1.5 GB"), size_in_bytes("512MiB")
    (1500000000, 536870912)
    """
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?) ?([MGT])(i?)B?", text, re.IGNORECASE)):
        raise Mistake(f"'{text}' is not a size such as 500MB or 2GB", text)
    return int(float(found[1]) * (1024 if found[3] else 1000) ** (2 + "MGT".index(found[2].upper())))


class Execution(TypedDict, total=False):
    """Settings of the whole run."""

    memory: Annotated[str, Verified(size_in_bytes)]
    timeout: Seconds
    max_retries: Annotated[int, at_least(0, "'max_retries'")]


class ErrorHandling(TypedDict, total=False):
    """The default `on_failure` and `retry` of your own strategies."""

    on_step_failure: OnFailure
    retry_policy: Attempts | Policy


SECTIONS: dict[str, Any] = {"execution": Execution, "error_handling": ErrorHandling}


def section(session: Session, name: str) -> Any:
    """Its settings; empty if the config has none."""
    if name not in session.config.sections:
        return {}
    value = resolve(session.config.sections[name].shorthand, session.environment.scope({}))
    try:
        return conform(value, SECTIONS[name], session.config.folder.joinpath, taken)
    except Misfit as misfit:
        misfit.args = (f"'{name}' {misfit}",)
        raise


def defaults(session: Session) -> dict[str, object]:
    """The options that `error_handling` gives to the user's own strategies."""
    handling = section(session, "error_handling")
    options = {"on_failure": handling.get("on_step_failure"), "retry": handling.get("retry_policy")}
    return {name: value for name, value in options.items() if value not in (None, "stop")}


def resource_arguments(session: Session, spec: Step) -> tuple[Strategy, dict[str, object], RunningStep]:
    """A resource is declared like a step, with its type in the place of a strategy."""
    kind = session.registry.resource_type(spec.name)
    binding, context = bind(kind, spec, opens_job=False), RunningStep(Call(session, spec, None))
    for mistake in binding.mistakes:
        raise mistake
    return kind, given(binding.prepared_arguments(session.environment.scope({}), context)), context


def open_resource(session: Session, spec: Step) -> object:
    kind, arguments, context = resource_arguments(session, spec)
    return kind.call(None, arguments, context)
