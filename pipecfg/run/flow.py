"""Following a `flow` from job to job."""

from collections import Counter
from collections.abc import Callable, Mapping

from pipecfg.errors import PipelineError, StepError
from pipecfg.protocols import Table
from pipecfg.run.call import Call
from pipecfg.run.eager import is_recoverable, run_eagerly
from pipecfg.run.options.retry import as_output
from pipecfg.run.options.when import truth
from pipecfg.run.state import Run
from pipecfg.run.step_context import RunningStep
from pipecfg.run.steps import perform
from pipecfg.spec.flow import FAILURE, SUCCESS, Flow, Path
from pipecfg.spec.model import JobSpec, StepSpec
from pipecfg.spec.scalars import as_text, plain
from pipecfg.spec.templates import resolve

_ABSENT = object()


def follow(flow: Flow, session: Run, input: object, run: Callable[[Call, Callable[[Call], object]], object]) -> None:
    """`run` carries out a job by the given action, and stores its result."""
    jobs: Mapping[str, JobSpec] = {job.name: job for job in session.config.jobs}
    visits: Counter[str] = Counter()
    name, output = flow.start_at, input
    while name != SUCCESS:
        call, paths, failure = Call(session, jobs[name], output), flow.leaving(name), None
        rescue = next((path for path in paths if path.type == "on_failure"), None)
        try:
            output = run(call, (lambda call: run_eagerly(perform, call)) if rescue else perform)
        except StepError as error:
            if not rescue or rescue.end == FAILURE or not is_recoverable(error, call):
                raise
            session.listeners.emit_error(failure := error)
            RunningStep(call).log.warning(f"{error.headline}; going on with {rescue.end}")
            session.forget(name)
            output = as_output(error)
        path = rescue if failure else next((each for each in paths if _matches(each, session, output)), None)
        visits[name] += 1
        with RunningStep(
            _call_of(path, session, output) if path else Call(session, _step(name, flow.line), output)
        ).attribute_errors():
            if path is None:
                raise PipelineError(f"no path from '{name}' matches its result")
            if path.end == FAILURE:
                told = f": {as_text(output['error'])}" if isinstance(output, Mapping) and "error" in output else ""
                raise EndedInFailure(f"the flow ends with failure{told}")
            if visits[path.end] >= flow.max_visits:
                raise PipelineError(f"'{path.end}' has run {flow.max_visits:,} times, which is flow.max_visits")
        name = path.end


class EndedInFailure(PipelineError):
    """A verdict, which running the pipeline again would not change."""

    final = True


def _step(job: str, line: int | None) -> StepSpec:
    return StepSpec("flow", job, line, line)


def _call_of(path: Path, session: Run, output: object) -> Call:
    return Call(session, _step(path.start, path.line), output)


def _matches(path: Path, session: Run, output: object) -> bool:
    if path.type not in ("expression", "output_equals"):
        return path.unconditional
    call = _call_of(path, session, output)
    with RunningStep(call).attribute_errors():
        value = resolve(path.value, call.scope)
        if path.type == "expression":
            return truth(value)
        found = output if path.field is None else _field(output, path.field)
        return isinstance(plain(found), bool) == isinstance(value, bool) and bool(value == found)


def _field(output: object, field: str) -> object:
    if isinstance(output, Table):
        if len(output) != 1:
            raise PipelineError(f"output_equals needs a mapping or one row, but the table has {len(output):,} rows")
        return output.column(field)[0]
    for key in [field] if isinstance(output, Mapping) and field in output else field.split("."):
        output = output.get(key, _ABSENT) if isinstance(output, Mapping) else _ABSENT
    return output.item() if type(output).__module__ == "numpy" else output  # type: ignore[attr-defined]
