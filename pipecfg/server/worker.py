"""The worker process, which runs one task at a time and exits when the server does."""

import gc
import json
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import redirect_stderr
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

from pipecfg.bind.values import as_table, is_tabular
from pipecfg.content import Content, Contents
from pipecfg.context import PipelineContext
from pipecfg.errors import ConfigError, PipelineError, StepError
from pipecfg.run.events import Event
from pipecfg.run.runner import Keep
from pipecfg.security.redaction import Secrets
from pipecfg.server import inspection, samples
from pipecfg.server.artifacts import Artifacts, collect_head, save_result, to_masked_json
from pipecfg.server.data_files import DataFiles
from pipecfg.server.settings import MAX_RESULT_ROWS, Task
from pipecfg.server.task_context import UserCode, create_context, task_confinement

Reply = dict[str, Any]


class _MaskedLog:
    """The stream for a run's log: the server's standard error, with secrets masked.

    What a run prints may be rows, and is dropped.
    """

    secrets = Secrets()

    def write(self, text: str) -> int:
        assert sys.__stderr__
        return sys.__stderr__.write(self.secrets.mask(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.__stderr__, name)


class _Interrupt:
    """The handler of SIGINT, and a run listener that raises again if a user's function has caught the interrupt."""

    received = in_finally = False

    @classmethod
    def handle(cls, *_: object) -> None:
        cls.received = True
        raise KeyboardInterrupt

    def before_step(self, event: Event) -> None:
        self.in_finally = event.job == "finally"

    def after_step(self, event: Event) -> None:
        if self.received and not self.in_finally and event.job != "finally":
            raise KeyboardInterrupt

    after_inner_step = after_step


def run(pc: PipelineContext, task: Task) -> Reply:
    emitted: list[tuple[str, object]] = []

    def on_emit(event: Any) -> None:
        emitted.append((event.target, output := event.output))
        assert task.events
        with task.events.open("a") as file:
            print(json.dumps([event.target, to_masked_json(output, pc.secrets)]), file=file)

    pc.hook(SimpleNamespace(on_emit=on_emit))
    pc.keep, input = Keep(every_result=False, rows_of_last=MAX_RESULT_ROWS + 1), _input(task)
    pc.hook(artifacts := Artifacts(pc, DataFiles(replace(task.confinement, uploads=None))))
    pc.hook(_Interrupt())
    assert task.result
    with task_confinement(pc, task), artifacts.messages.collecting():
        try:
            pc.execute(input)
        finally:
            if pc.secrets.in_sql:
                logging.getLogger("pipecfg").info("the run puts a secret into SQL, so *** hides any piece of one")
            artifacts.save(task.result)
        try:
            result, error = collect_head(pc.last_result, MAX_RESULT_ROWS), None
        except PipelineError as failure:
            result, error = None, f"the result cannot be sent: {pc.secrets.mask(str(failure))}"
    events = [(name, to_masked_json(payload, pc.secrets)) for name, payload in emitted]
    return {"events": events} | ({"error": error} if error else save_result(result, pc.secrets, task.result))


def _input(task: Task) -> object:
    if not (uploads := task.confinement.uploads) or not task.input_files:
        return as_table(task.input) if task.as_table and is_tabular(task.input) else task.input
    files = [Content(name, (uploads / name).read_bytes(), kind) for name, kind in task.input_files.items()]
    return files[0] if len(files) == 1 else Contents(files)


_ACTIONS: dict[str, Callable[[PipelineContext, Task], Reply]] = {
    "run": run,
    "check": inspection.check,
    "outline": inspection.outline,
    "strategies": inspection.strategies,
    "graph": inspection.graph,
    "preview": inspection.preview,
    "trace": inspection.trace,
    "diff": inspection.diff,
    "marks": inspection.marks,
    "parts": samples.parts,
    "sample": samples.sample,
}


def handle_task(task: Task | list[Task], output: _MaskedLog) -> Reply:
    """Run a task, or each of a list, and return the reply. Its `restart` asks for this process to be replaced."""
    if isinstance(task, list):
        replies = [handle_task(part, output) for part in task]
        return {"status": "succeeded", "replies": replies, "restart": any(reply["restart"] for reply in replies)}
    output.secrets = Secrets()
    try:
        with create_context(task) as pc:
            output.secrets = pc.secrets
            reply = {"status": "succeeded"} | _ACTIONS[task.action](pc, task)
    except BaseException as error:
        reply = _failure_reply(error, task.file, output.secrets.mask)
    # A thread that outlives its step, as after a timeout, would go on during the next run.
    return reply | {"restart": bool(reply.get("restart") or UserCode.loaded or _has_stray_threads())}


def _failure_reply(error: BaseException, file: str, mask: Callable[[str], str]) -> Reply:
    if not isinstance(error, ConfigError | StepError):
        is_unexpected = not isinstance(error, PipelineError)
        message = f"{type(error).__name__}: {error}" if is_unexpected else str(error)
        return {"status": "failed", "error": mask(message), "restart": is_unexpected}
    found = error.faults if isinstance(error, ConfigError) else [failure.fault for failure in error.failures]
    return {
        "status": "failed",
        "error": mask(f"{error}\n{getattr(error, 'frames', '')}".rstrip()),
        "faults": [inspection.describe_fault(fault, file, mask) for fault in found],
        "code": 403 if error.refused else 422 if isinstance(error, ConfigError) else 200,
        "restart": isinstance(error.__cause__, MemoryError | RecursionError | TimeoutError),
    }


def _has_stray_threads() -> bool:
    return any(not thread.name.startswith(("MainThread", "lifeline", "Dummy-")) for thread in threading.enumerate())


def _warm_up() -> None:
    import pandas  # noqa: F401

    with TemporaryDirectory() as scratch:
        (data := Path(scratch, "rows.csv")).write_text("kind,n,day\na,1,2024-01-01\nb,2.5,2024-01-02\n")
        steps = [{"read": str(data)}, {"filter": "n > ${0}"}, {"derive": {"m": "n * 2"}}, {"sort": "m"}]
        with PipelineContext({"pipeline": steps}) as pc:
            pc.execute()
            save_result(collect_head(pc.last_result, MAX_RESULT_ROWS), pc.secrets, Path(scratch, "result"))
    gc.freeze()


def _exit_with_server(lifeline: int) -> None:
    os.read(lifeline, 1)  # nothing is ever written, so this returns when the server's end is closed
    os.killpg(os.getpid(), signal.SIGKILL)


def main(connection: int, lifeline: int) -> None:
    for descriptor in (connection, lifeline):
        os.set_inheritable(descriptor, False)
    threading.Thread(target=_exit_with_server, args=(lifeline,), name="lifeline", daemon=True).start()
    signal.signal(signal.SIGINT, _Interrupt.handle)
    output: Any = _MaskedLog()
    logging.basicConfig(stream=output, format="%(message)s")
    logging.getLogger("pipecfg").setLevel(logging.INFO)
    _warm_up()
    with Connection(connection) as server, redirect_stderr(sys.stdout):
        try:
            server.send_bytes(b"ready")
            while True:
                server.send_bytes(json.dumps(handle_task(server.recv(), output)).encode())
        except (EOFError, OSError, KeyboardInterrupt):
            return


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
