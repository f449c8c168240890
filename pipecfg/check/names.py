"""The names in templates and references, which are checked even in branches that a run will not take."""

from pipecfg.bind.scope import Names
from pipecfg.errors import UsageError
from pipecfg.spec.model import Config
from pipecfg.spec.templates import RESOURCES, Placeholder, ResourceReference, referenced_name


def undefined_names(placeholder: Placeholder, scope: Names, config: Config) -> list[UsageError]:
    names = sorted(name for name in placeholder.names if name not in scope)
    errors = [UsageError(f"undefined name '{name}'{_advice(name, scope)}", name, scope) for name in names]
    if isinstance(placeholder, ResourceReference) and placeholder.path not in scope[RESOURCES]:
        errors.append(UsageError(f"there is no resource '{placeholder.path}'", placeholder.path, scope[RESOURCES]))
    for path in placeholder.references or ():
        try:
            referenced_name(path, scope["context"])
        except UsageError as error:
            is_job = any(job.name == error.near for job in config.jobs)
            errors.append(UsageError(f"job '{error.near}' has not finished by then", error.near) if is_job else error)
    for each in errors:
        each.line = placeholder.line
    return errors


def _advice(name: str, scope: Names) -> str:
    if name == "item":
        return "; it exists inside a step or job with `foreach`, but not in that one's own `when`"
    if name == "mark":
        return "; it exists in a step with `incremental`"
    if name in scope["context"]:
        return f"; a stored result is context.{name}"
    hyphenated = next((each for each in scope if name in each.split("-")), None)
    return f"; a name with a hyphen is context['{hyphenated}']" if hyphenated else ""


def named_results(placeholder: Placeholder, scope: Names) -> set[str]:
    """Return the names that a sound placeholder takes from `context`."""
    context = scope["context"]
    return (
        set(context)
        if placeholder.references is None
        else {referenced_name(path, context) for path in placeholder.references}
    )
