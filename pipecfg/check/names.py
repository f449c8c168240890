"""The names in templates and references, which are checked even in branches that a run will not take."""

from pipecfg.bind.scope import Names
from pipecfg.errors import UsageError
from pipecfg.spec.model import Config
from pipecfg.spec.templates import RESOURCES, Placeholder, Resource, referent


def undefined(placeholder: Placeholder, scope: Names, config: Config) -> list[UsageError]:
    names = sorted(name for name in placeholder.names if name not in scope)
    mistakes = [UsageError(f"undefined name '{name}'{_advice(name, scope)}", name, scope) for name in names]
    if isinstance(placeholder, Resource) and placeholder.path not in scope[RESOURCES]:
        mistakes.append(UsageError(f"there is no resource '{placeholder.path}'", placeholder.path, scope[RESOURCES]))
    for path in placeholder.references or ():
        try:
            referent(path, scope["context"])
        except UsageError as mistake:
            is_job = any(job.name == mistake.near for job in config.jobs)
            mistakes.append(
                UsageError(f"job '{mistake.near}' has not finished by then", mistake.near) if is_job else mistake
            )
    for each in mistakes:
        each.line = placeholder.line
    return mistakes


def _advice(name: str, scope: Names) -> str:
    if name == "item":
        return "; it exists inside a step or job with `foreach`, but not in that one's own `when`"
    if name in scope["context"]:
        return f"; a stored result is context.{name}"
    hyphenated = next((each for each in scope if name in each.split("-")), None)
    return f"; a name with a hyphen is context['{hyphenated}']" if hyphenated else ""


def referents(placeholder: Placeholder, scope: Names) -> set[str]:
    """The names that a sound placeholder takes from `context`."""
    context = scope["context"]
    return (
        set(context) if placeholder.references is None else {referent(path, context) for path in placeholder.references}
    )
