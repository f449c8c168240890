"""Parse the section `tests`. Its values are plain data, with no templates or references."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from toolz import keymap

from pipecfg.errors import UsageError
from pipecfg.spec.document import line_of
from pipecfg.spec.model import TestSpec
from pipecfg.spec.scalars import as_text

CASE_KEYS = {
    "name": "What the test shows.",
    "job": "The job whose result is compared; by default the last.",
    "given": "Rows that stand in for a job, or for a file or database table that is read.",
    "environment": "Values that override the config's.",
    "input": "What each job's first step gets.",
    "expect": "The job's result: its rows in order, or any other value.",
}
Report = Callable[[int | None, object], None]


def read_tests(
    entries: object, line: int | None, jobs: Sequence[str], last: str, environment: Collection[str], report: Report
) -> tuple[TestSpec, ...]:
    """Return the tests, and report their faults. `last` is the job that a test is of unless it names one."""
    if entries is not None and not isinstance(entries, list):
        report(line, "'tests' is a list: put a dash before each test")
    if not isinstance(entries, list) or not jobs:
        return ()
    tests = []
    for index, entry in enumerate(entries):
        if isinstance(entry, Mapping):
            tests.append(
                _parse_case(entry, f"test {index + 1}", line_of(entries, index), jobs, last, environment, report)
            )
        else:
            report(line_of(entries, index), "a test is a mapping, such as {given: {a.csv: [{n: 1}]}, expect: [{n: 1}]}")
    return tuple(tests)


def _parse_case(
    entry: Mapping[Any, Any],
    name: str,
    line: int | None,
    jobs: Sequence[str],
    last: str,
    known: Collection[str],
    report: Report,
) -> TestSpec:
    keys_or_suggestions = set(entry)
    for key in entry:
        if key not in CASE_KEYS:
            error = UsageError(f"a test has no key '{key}' (it takes: {', '.join(CASE_KEYS)})", str(key), CASE_KEYS)
            report(line_of(entry, key), error)
            keys_or_suggestions.add(error.suggestion)
    if "expect" not in keys_or_suggestions:
        report(line, "a test needs 'expect': the rows that the job should give")
    job = last if entry.get("job") is None else as_text(entry["job"])
    if job not in jobs:
        report(line_of(entry, "job"), UsageError(f"there is no job '{job}'", job, jobs))

    def mapping(key: str, contents: str) -> Mapping[Any, Any]:
        if not isinstance(value := entry.get(key), Mapping | None):
            report(line_of(entry, key), f"'{key}' is a mapping of {contents}")
        return value if isinstance(value, Mapping) else {}

    given, environment = mapping("given", "jobs or paths to rows"), mapping("environment", "names to values")
    for key in environment:
        if (text := as_text(key)) not in known:
            report(line_of(environment, key), UsageError(f"the environment has no '{text}' to set", text, known))
    if job in jobs and job in map(as_text, given):
        report(line_of(entry, "given"), f"job '{job}' is both given and tested, so the test would run nothing")
    return TestSpec(
        name=as_text(entry.get("name") or name),
        line=line,
        job=job,
        given=keymap(as_text, given),
        environment=keymap(as_text, environment),
        input=entry.get("input"),
        expect=entry.get("expect"),
        lines={as_text(key): line_of(given, key) for key in given},
    )
