"""A step's view of its run."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pipecfg.bind.scope import Unknown
from pipecfg.bind.tracebacks import user_frames
from pipecfg.bind.values import View, as_table, from_user, is_one_shot, is_tabular
from pipecfg.errors import DataError, PipelineError, StepError, UsageError
from pipecfg.protocols import Sql, StepContext, Stop, Table, UnknownUntilRun, current_step
from pipecfg.run.brief import brief
from pipecfg.run.call import Call
from pipecfg.run.events import Event, PlanEvent
from pipecfg.spec.model import JobSpec


class RunningStep(StepContext):
    def __init__(self, call: Call) -> None:
        session, spec, self.rejects = call.session, call.step, call.rejects
        self.session, self.spec, self.number = session, spec, call.number
        self.attempt, self._names = call.attempt, call.names
        self.job, self.step, self.folder = spec.job, spec.name, session.config.folder
        self.pending, self.sources = session.pending, session.sources
        self.input: object = None
        self.arguments: Mapping[str, object] = {}
        self.hint = ""  # added to the message if the step fails

    @property
    def environment(self) -> View:
        return View(self.session.environment)

    @property
    def store(self) -> View:
        return View(self.session.results)

    @property
    def log(self) -> "logging.LoggerAdapter[Any]":
        return _StepLog(self)

    @property
    def resources(self) -> View:
        return View(self.session.resources)

    def run_pipeline(self, path: Path, environment: Mapping[str, object], input: object) -> object:
        return self.session.nested(self, path, environment, input)

    def table(self, name: str) -> Table:
        results = self.session.results
        if (found := self.session.result_named(name)) is None:
            raise UsageError(f"there is no stored table '{name}'", name, [*results, "input"])
        if isinstance(result := results[found], Unknown):
            from pipecfg.tables.hidden import hidden_table

            return hidden_table(result.step)
        if not is_tabular(result):
            raise UsageError(f"the result '{found}' is not a table", name)
        return as_table(result)

    def mask(self, text: str) -> str:
        return self.session.environment.secrets.mask(text)

    def flush(self) -> None:
        self.session.flush()

    def wrote(self, target: str, rows: int | None = None) -> None:
        self.sources.clear()
        self.session.listeners.emit("after_write", Event(self.spec, target=self.mask(target), rows=rows))

    def emit(self, name: str, data: object) -> None:
        self.session.listeners.emit("on_emit", Event(self.spec, data, target=name))

    def computed(self, seconds: float, succeeded: bool, steps: Callable[[], Iterable[StepContext | None]]) -> None:
        event = PlanEvent(seconds, succeeded, lambda: (each.spec for each in steps() if isinstance(each, RunningStep)))
        self.session.listeners.emit("after_plan", event)

    @contextmanager
    def attribute_errors(self) -> Iterator[None]:
        """Within this block, this is the current step, and any error is its failure."""
        token = current_step.set(self)
        try:
            yield
            return
        except (StepError, Stop, UnknownUntilRun):
            raise
        except (Exception, SystemExit) as cause:
            if self.pending.dry:
                raise
            error = self.failure(cause)
        finally:
            current_step.reset(token)
        self.flush()  # the steps before it still take effect, and an earlier failure comes first
        raise error

    def failure(self, cause: BaseException) -> StepError:
        if isinstance(cause, StepError):
            return cause
        what = str(cause) if isinstance(cause, PipelineError) else f"{type(cause).__name__}: {cause}".rstrip(": ")
        message = self.mask(f"{self._who()}: {what}{self.hint}")
        error = StepError(self.session.config.fault(self.spec, cause, message), self.job, self.step)
        rows = cause.rows if isinstance(cause, DataError) else None
        error.details = View(
            {"input": self._masked(self.input), "arguments": self._masked(self.arguments), "rows": rows}
        )
        error.number, error.frames = self.number, self.mask(user_frames(cause))
        error.reason, error.spec = self.mask(str(cause) or what), self.spec
        error.__cause__ = self.session.environment.secrets.scrubbed(cause)
        return error

    def _who(self) -> str:
        if self.spec is self.session.config.sections.get("execution"):
            return "the run"
        item = f", item {brief(self._names['item'])}" if "item" in self._names else ""
        return f"job '{self.job}'" + ("" if isinstance(self.spec, JobSpec) else f", step '{self.step}'") + item

    def _masked(self, value: object, depth: int = 0) -> object:
        if type(value) is dict and depth < 20:
            return {key: self._masked(item, depth + 1) for key, item in value.items()}
        if type(value) is list and depth < 20:
            return [self._masked(item, depth + 1) for item in value]
        return self.mask(str(value)) if isinstance(value, str | Sql) else value


def replayable(value: Any, call: Call) -> object:
    """A generator's items as a list, wherever they may be wanted twice."""
    if not is_one_shot(value):
        return value
    with RunningStep(call).attribute_errors():
        return from_user(list(value))


class _StepLog(logging.LoggerAdapter[Any]):
    """Puts the job and the step on each record, and keeps secrets out of it."""

    def __init__(self, step: RunningStep) -> None:
        super().__init__(
            logging.getLogger("pipecfg"),
            {"job": step.job, "step": step.step},
        )
        self._mask = step.mask

    def log(self, level: int, msg: object, *args: Any, **kwargs: Any) -> None:
        if self.isEnabledFor(level):
            text = logging.LogRecord("", level, "", 0, msg, args, None).getMessage()
            if kwargs.pop("exc_info", None):
                from traceback import format_exc

                text += f"\n{format_exc().rstrip()}"
            super().log(level, self._mask(text), **kwargs)
