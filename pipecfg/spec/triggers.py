"""Parse the section `triggers`, which says what starts a pipeline under `pipecfg serve`."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import PurePosixPath
from typing import Any

from pipecfg.errors import UsageError
from pipecfg.spec.document import line_of
from pipecfg.spec.scalars import as_text

TRIGGER_KINDS = {
    "schedule": "When to run, as cron's five fields: minute, hour, day of the month, month, day of the week.",
    "webhook": "Run on POST /hooks/NAME. The body is the input.",
    "file": "Run when files that match this glob have been written. Their paths are the input.",
    "event": "Run when a pipeline emits this event. Its data is the input.",
}
TRIGGER_SETTINGS = {
    "schedule": {"timezone": "Such as Europe/Berlin. By default UTC."},
    "webhook": {"secret_variable": "The environment variable that holds the secret. By default the server makes one."},
    "file": {"quiet": "For how many seconds a file must stay unchanged. By default 2."},
    "event": {},
}


@dataclass(frozen=True)
class Trigger:
    kind: str
    value: str
    line: int | None = field(default=None, compare=False)
    timezone: str = "UTC"
    secret_variable: str | None = None
    quiet: float = 2

    def __str__(self) -> str:
        return f"{self.kind} {self.value}"

    def next_after(self, moment: datetime) -> datetime:
        """Return the next time of a schedule, in UTC.

        As in cron, 0 or 7 is Sunday, and if neither day field starts with `*`, a day that fits either one counts. A
        fixed time that the clocks leave out comes right after their change.
        """
        from zoneinfo import ZoneInfo

        from cronsim import CronSim

        times = (time.astimezone(UTC) for time in CronSim(self.value, moment.astimezone(ZoneInfo(self.timezone))))
        # In an hour that the clocks repeat, the first may lie in the past.
        return next((time for time in times if time > moment), datetime.max.replace(tzinfo=UTC))


def read_triggers(section: object, line: int | None, report: Callable[[int | None, object], None]) -> Iterator[Trigger]:
    """Yield the valid triggers, and report the faults of the others."""
    if section is not None and not isinstance(section, list):
        report(line, "'triggers' is a list, such as [{schedule: '0 6 * * *'}]: put a dash before each")
    for index, entry in enumerate(section if isinstance(section, list) else ()):
        entry_line = line_of(section, index, line)
        if not isinstance(entry, Mapping) or not entry:
            report(entry_line, f"a trigger is 'KIND: VALUE', and the kinds are: {', '.join(TRIGGER_KINDS)}")
            continue
        kind = next((key for key in entry if key in TRIGGER_KINDS), None)
        if kind is None:
            key = next(
                (key for key in entry if not any(key in settings for settings in TRIGGER_SETTINGS.values())),
                next(iter(entry)),
            )
            message = f"unknown trigger '{key}' (there are: {', '.join(TRIGGER_KINDS)})"
            report(line_of(entry, key, entry_line), UsageError(message, str(key), TRIGGER_KINDS))
            continue
        values = {}
        for key, value in entry.items():
            try:
                values[key] = _parse_setting(kind, key, value)
            except UsageError as error:
                report(line_of(entry, key, entry_line), error)
        if len(values) == len(entry):
            yield Trigger(kind, values.pop(kind), entry_line, **values)


def validate_name(name: str) -> str:
    """Return the name of an event or a webhook. Raise `UsageError` if it is not valid."""
    if not re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII):
        raise UsageError(f"'{name}' is no name: use up to 100 letters, digits, '_', '-' and '.'")
    return name


def _parse_setting(kind: str, key: object, value: object) -> Any:
    if key != kind and key in TRIGGER_KINDS:
        raise UsageError(f"'{key}' is another trigger than '{kind}': put a dash before it")
    if key != kind and key not in TRIGGER_SETTINGS[kind]:
        takes = f"it takes '{', '.join(TRIGGER_SETTINGS[kind])}'" if TRIGGER_SETTINGS[kind] else "it takes no other"
        raise UsageError(f"the trigger '{kind}' has no key '{key}': {takes}", str(key), TRIGGER_SETTINGS[kind])
    if value is None or isinstance(value, list | Mapping):
        raise UsageError(f"'{key}' needs one value")
    if "${" in as_text(value):
        raise UsageError(f"'{key}' takes no template, since a trigger is read before any run")
    return _PARSERS[str(key)](as_text(value))


def _parse_schedule(text: str) -> str:
    from cronsim import CronSim, CronSimError

    fields = "five fields (minute, hour, day of the month, month, day of the week), such as '30 6 * * mon-fri'"
    if len(text.split()) != 5:
        raise UsageError(f"'{text}' is no schedule: write {fields}")
    try:
        CronSim(text, datetime.now(UTC))
    except (CronSimError, ValueError) as error:
        raise UsageError(f"the schedule '{text}' has a {str(error).lower()}: write {fields}") from None
    return text


def _parse_timezone(name: str) -> str:
    from zoneinfo import ZoneInfo, available_timezones

    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise UsageError(f"unknown time zone '{name}'", name, sorted(available_timezones())) from None
    return name


def _parse_variable(name: str) -> str:
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
        raise UsageError(
            "'secret_variable' is the name of an environment variable, in capitals, and not the secret itself"
        )
    return name


def _parse_glob(text: str) -> str:
    path = PurePosixPath(text)
    if path.is_absolute() or ".." in path.parts or text.startswith("~") or "://" in text or "\0" in text:
        raise UsageError(f"'{text}' is outside the config's folder: write a glob such as inbox/*.csv")
    if not path.parts or text.endswith("/"):
        raise UsageError(f"'{text}' names no files: write a glob such as inbox/*.csv")
    if any(part.startswith(".") for part in path.parts):
        raise UsageError(f"'{text}' names hidden files, which never start a run")
    return str(path)


def _parse_seconds(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]+)?", text) or not float(text):
        raise UsageError("'quiet' is a number of seconds, more than 0")
    return float(text)


_PARSERS: dict[str, Callable[[str], object]] = {
    "schedule": _parse_schedule,
    "timezone": _parse_timezone,
    "webhook": validate_name,
    "secret_variable": _parse_variable,
    "file": _parse_glob,
    "quiet": _parse_seconds,
    "event": validate_name,
}
