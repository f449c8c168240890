"""A step as it was probably meant, so that checking can go on past a fault without noise that follows from it."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pipecfg.errors import UsageError
from pipecfg.spec.model import StepSpec
from pipecfg.spec.templates import Placeholder, Template


def with_suggestion(step: StepSpec, mistake: UsageError) -> StepSpec:
    typed, meant = str(mistake.near), str(mistake.suggestion)
    word = re.compile(rf"([\"`]?)(?<!\w){re.escape(typed)}(?!\w)\1")

    def respell(value: object) -> object:
        if isinstance(value, Template):
            return replace(value, pieces=tuple(str(respell(piece)) for piece in value.pieces))
        if not isinstance(value, str):
            return value
        is_name = mistake.formula is None and not re.search(r"[()=<>]", value)
        return word.sub(lambda _: meant if is_name or meant.isidentifier() else f"`{meant}`", value)

    arguments = {key: changed(value, respell) for key, value in step.arguments.items()}
    amended = replace(step, shorthand=changed(step.shorthand, respell), arguments=arguments)
    if amended == step:  # only now, since a key may be the name of a new column
        amended = replace(step, arguments={meant if key == typed else key: value for key, value in arguments.items()})
    return amended


def with_placeholders_replaced(step: StepSpec, new: Callable[[Placeholder], object]) -> StepSpec:
    def swap(value: object) -> object:
        return new(value) if isinstance(value, Placeholder) else value

    parts = changed([step.shorthand, dict(step.arguments), dict(step.options)], swap)
    return replace(step, shorthand=parts[0], arguments=parts[1], options=parts[2])


def changed(value: object, change: Callable[[object], object]) -> Any:
    if isinstance(value, dict):
        return {change(key): changed(item, change) for key, item in value.items()}
    return [changed(item, change) for item in value] if isinstance(value, list) else change(value)
