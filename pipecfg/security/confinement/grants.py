"""Grant an operator's config what it uses by itself: all that would be refused in a check with no values."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from toolz import dissoc

from pipecfg.errors import PipelineError
from pipecfg.security.confinement.addresses import parse_address
from pipecfg.security.confinement.base import Confinement, Grant, use_guard
from pipecfg.security.confinement.rules import ConfinedGuard


class _RecordingGuard(ConfinedGuard):
    """Grants each use that `ConfinedGuard` would refuse."""

    def refuse(self, kind: str, used: object, message: str) -> None:
        self.granted.add((kind, str(used)))
        if kind == "url":
            self.granted.update(_origin_grant(str(used)))

    def imports_from(self, root: Path) -> bool:
        self.granted.add(("imports", str(root)))
        return True


def with_grants(confinement: Confinement, pc: Any) -> Confinement:
    """Return a copy that also allows what the config of this `PipelineContext` uses when it gets no values.

    The config is checked as a trusted one, so call this within `confine_saved_configs`.
    """
    config, recorder = pc.config, _RecordingGuard(replace(confinement, uploads=None))
    jobs = tuple(map(_without_when, config.jobs))
    with use_guard(recorder):
        probe = type(pc)(replace(config, jobs=jobs, finally_=config.finally_ and _without_when(config.finally_)))
        with suppress(PipelineError):  # the run reports its faults
            probe.outline()
        # The start of a URL whose rest only the run can tell.
        templates = [each for job in jobs for step in job.steps for each in step.placeholders()]
        starts = [re.sub("[^/]*$", "", each.pieces[0]) for each in templates if hasattr(each, "pieces")]
        for name in config.environment:
            with suppress(PipelineError):
                starts.append(probe.environment[name])
    origins = (grant for start in starts if isinstance(start, str) for grant in _origin_grant(start))
    text = "\n".join(line for each in (config.document, *config.included.values()) for line in each.lines)
    names = re.findall(r"""\b(?:getenv|secret)\(\s*\\?['"]+(\w+)\\?['"]+\s*[,)]""", text)
    granted = {*recorder.granted, *origins, *(("variable", name) for name in names), ("objects", "")}
    return replace(confinement, granted=frozenset(granted))


def _without_when(step: Any) -> Any:
    """Return the step or job without `when`, since a value from HTTP may switch it on."""
    inner = {"steps": tuple(map(_without_when, step.steps))} if hasattr(step, "steps") else {}
    return replace(step, options=dissoc(step.options, "when"), **inner)


def _origin_grant(url: str) -> Iterator[Grant]:
    """Yield the grant of a URL's origin. A file:// URL has none, since it would be the whole disk."""
    if re.match(r"(?!file:|local:)\w+://[^/]", url, re.IGNORECASE) and (address := parse_address(url)):
        yield "origin", address.origin
