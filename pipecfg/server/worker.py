"""A worker process: it carries out one task at a time, and ends when the server does."""

import gc
import json
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import redirect_stderr
from dataclasses import asdict
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

from pipecfg.content import Content, Contents
from pipecfg.context import PipelineContext
from pipecfg.errors import ConfigError, PipelineError, StepError
from pipecfg.run.runner import Keep
from pipecfg.security.redaction import Secrets
from pipecfg.server import inspecting
from pipecfg.server.masking import masked_json
from pipecfg.server.packing import held, packed
from pipecfg.server.served import Served, context_of, guarded
from pipecfg.server.settings import KEPT_ROWS
from pipecfg.server.tasks import Task

Reply = dict[str, Any]


class _Masked:
    """What a run logs goes to the server's standard error. What it prints may be rows, and is dropped."""

    secrets = Secrets()

    def write(self, text: str) -> int:
        assert sys.__stderr__
        return sys.__stderr__.write(self.secrets.mask(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.__stderr__, name)


def run(pc: Served, task: Task) -> Reply:
    emitted: list[tuple[str, object]] = []
    pc.hook(SimpleNamespace(on_emit=lambda event: emitted.append((event.target, event.output))))
    pc.keep, input = Keep(every_result=False, rows_of_last=KEPT_ROWS + 1), _input(task)
    with guarded(pc, task):
        pc.execute(input)
        try:
            result, error = held(pc.last_result, KEPT_ROWS), None
        except PipelineError as problem:
            result, error = None, f"the result cannot be sent: {pc.secrets.mask(str(problem))}"
    events = [(name, masked_json(payload, pc.secrets)) for name, payload in emitted]
    assert task.result
    return {"events": events} | ({"error": error} if error else packed(result, pc.secrets, task.result))


def _input(task: Task) -> object:
    if not (uploads := task.confinement.uploads) or not task.input_files:
        return task.input
    files = [Content(name, (uploads / name).read_bytes(), kind) for name, kind in task.input_files.items()]
    return files[0] if len(files) == 1 else Contents(files)


_ACTIONS: dict[str, Callable[[Served, Task], Reply]] = {
    "run": run,
    "check": inspecting.check,
    "outline": inspecting.outline,
    "strategies": inspecting.strategies,
    "graph": inspecting.graph,
    "preview": inspecting.preview,
}


def reply_to(task: Task | list[Task], output: _Masked) -> Reply:
    """`spent` asks for this process to be replaced."""
    if isinstance(task, list):
        replies = [reply_to(each, output) for each in task]
        return {"status": "succeeded", "replies": replies, "spent": any(each["spent"] for each in replies)}
    output.secrets = Secrets()
    try:
        with context_of(task) as pc:
            output.secrets = pc.secrets
            reply = {"status": "succeeded"} | _ACTIONS[task.action](pc, task)
    except BaseException as error:
        reply = _failure(error, output.secrets.mask)
    # A thread that outlives its step, as after a timeout, would go on during the next run.
    return reply | {"spent": bool(reply.get("spent") or Served.has_met_code or _has_strays())}


def _failure(error: BaseException, mask: Callable[[str], str]) -> Reply:
    if not isinstance(error, ConfigError | StepError):
        is_odd = not isinstance(error, PipelineError)
        message = f"{type(error).__name__}: {error}" if is_odd else str(error)
        return {"status": "failed", "error": mask(message), "spent": is_odd}
    faults = error.faults if isinstance(error, ConfigError) else [error.fault]
    return {
        "status": "failed",
        "error": mask(f"{error}\n{getattr(error, 'frames', '')}".rstrip()),
        "faults": [asdict(each) | {"message": mask(each.message), "text": mask(each.text)} for each in faults],
        "code": 403 if error.refused else 422 if isinstance(error, ConfigError) else 200,
        "spent": isinstance(error.__cause__, MemoryError | RecursionError | TimeoutError),
    }


def _has_strays() -> bool:
    return any(not each.name.startswith(("MainThread", "lifeline", "Dummy-")) for each in threading.enumerate())


def _warm_up() -> None:
    import pandas  # noqa: F401

    with TemporaryDirectory() as scratch:
        (data := Path(scratch, "rows.csv")).write_text("kind,n,day\na,1,2024-01-01\nb,2.5,2024-01-02\n")
        steps = [{"read": str(data)}, {"filter": "n > ${0}"}, {"derive": {"m": "n * 2"}}, {"sort": "m"}]
        with PipelineContext({"pipeline": steps}) as pc:
            pc.execute()
            packed(held(pc.last_result, KEPT_ROWS), pc.secrets, Path(scratch, "result"))
    gc.freeze()


def _end_with_server(lifeline: int) -> None:
    os.read(lifeline, 1)  # nothing is ever written, so this returns when the server's end is closed
    os.killpg(os.getpid(), signal.SIGKILL)


def main(line: int, lifeline: int) -> None:
    for end in (line, lifeline):
        os.set_inheritable(end, False)
    threading.Thread(target=_end_with_server, args=(lifeline,), name="lifeline", daemon=True).start()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a server in the background has it ignored
    output: Any = _Masked()
    logging.basicConfig(stream=output, format="%(message)s")
    logging.getLogger("pipecfg").setLevel(logging.INFO)
    _warm_up()
    with Connection(line) as server, redirect_stderr(sys.stdout):
        try:
            server.send_bytes(b"ready")
            while True:
                server.send_bytes(json.dumps(reply_to(server.recv(), output)).encode())
        except (EOFError, OSError, KeyboardInterrupt):
            return


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
