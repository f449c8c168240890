"""What an operator's config uses by itself: whatever the rules would refuse while it is checked with no values."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from toolz import dissoc

from pipecfg.errors import PipelineError
from pipecfg.security.confinement import Confinement, Grant, guarded_by
from pipecfg.security.confinement.addresses import address_of
from pipecfg.security.confinement.rules import Rules


class _Noting(Rules):
    def refuse(self, kind: str, used: object, message: str) -> None:
        self.granted.add((kind, str(used)))
        if kind == "url":
            self.granted.update(_origin(str(used)))

    def imports_from(self, root: Path) -> bool:
        self.granted.add(("imports", str(root)))
        return True


def with_grants(confinement: Confinement, pc: Any) -> Confinement:
    config, noting = pc.config, _Noting(replace(confinement, uploads=None))
    jobs = tuple(map(_unconditional, config.jobs))
    with guarded_by(noting):
        probe = type(pc)(replace(config, jobs=jobs, finally_=config.finally_ and _unconditional(config.finally_)))
        with suppress(PipelineError):  # the run reports its faults
            probe.outline()
        # The start of a URL whose rest only the run can tell.
        templates = [each for job in jobs for step in job.steps for each in step.placeholders()]
        starts = [re.sub("[^/]*$", "", each.pieces[0]) for each in templates if hasattr(each, "pieces")]
        for name in config.environment:
            with suppress(PipelineError):
                starts.append(probe.environment[name])
    origins = (grant for start in starts if isinstance(start, str) for grant in _origin(start))
    names = re.findall(r"""\b(?:getenv|secret)\(\s*\\?['"]+(\w+)\\?['"]+\s*[,)]""", "\n".join(config.document.lines))
    granted = {*noting.granted, *origins, *(("variable", name) for name in names), ("objects", "")}
    return replace(confinement, granted=frozenset(granted))


def _unconditional(step: Any) -> Any:
    """A value from HTTP may switch a step on."""
    inner = {"steps": tuple(map(_unconditional, step.steps))} if hasattr(step, "steps") else {}
    return replace(step, options=dissoc(step.options, "when"), **inner)


def _origin(url: str) -> Iterator[Grant]:
    """A file:// URL has none: it would be the whole disk."""
    if re.match(r"(?!file:|local:)\w+://[^/]", url, re.IGNORECASE) and (address := address_of(url)):
        yield "origin", address.origin
