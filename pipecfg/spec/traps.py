"""YAML's own traps, each with a message that shows the cure."""

from ruamel.yaml.error import MarkedYAMLError


def explain(error: MarkedYAMLError, lines: list[str]) -> tuple[int, str]:
    """The line and the message for text that does not parse."""
    if "quoted scalar" in (error.context or "") and "found unexpected" in error.problem:
        return error.context_mark.line + 1, "a quote is opened here and never closed"
    last = max(number for number, line in enumerate(lines, 1) if line.strip())
    return min(error.problem_mark.line + 1, last), f"this is not valid YAML: {error.problem}"
