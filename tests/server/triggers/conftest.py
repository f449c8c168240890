import time
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from pipecfg import PipelineContext
from pipecfg.server.errors import QueueFull
from pipecfg.server.triggers.launcher import Launcher
from pipecfg.server.triggers.poller import Poller, dispatch_event
from pipecfg.spec.load import load
from pipecfg.state.history.runs import History


class Bench:
    """A service whose clock and runs move only when the test says so."""

    def __init__(self, folder):
        self.folder, self.now, self.full = folder, time.time(), False
        self.queue, self.started = [], []
        self.state_folder = folder.parent / "state"
        self.state_folder.mkdir()
        self.restart()

    def restart(self):
        self.launcher = Launcher(self)
        self.poller = Poller(self.launcher, since=0)

    def pipelines(self):
        paths = sorted(self.folder.glob("*.yaml"))
        return [SimpleNamespace(name=path.stem, path=path, config=load(path)) for path in paths]

    def is_active(self, name):
        return any(run.name == name for run in self.queue)

    def submit(self, name, *, input, trigger, depth, from_http, on_stored):
        if self.full:
            raise QueueFull("the queue is full")
        id = History(self.folder).queue(f"{name}.yaml", trigger)
        if on_stored:
            on_stored()
        self.queue.append(SimpleNamespace(id=id, name=name, input=input, depth=depth, done=Future()))
        self.started.append((name, input))
        return self.queue[-1]

    def poll(self, *pauses):
        for seconds in pauses or (0, 3):
            self.now += seconds
            self.poller.poll(self.now)

    def run_next(self):
        run, events = self.queue.pop(0), []
        with PipelineContext(self.folder / f"{run.name}.yaml", history=run.id) as pc:
            pc.hook(SimpleNamespace(on_emit=events.append))
            pc.execute(run.input)
        run.done.set_result(None)
        for event in events:
            dispatch_event(self.launcher, event.target, event.output, run.depth)

    def run_all(self):
        self.poll()
        while self.queue:
            assert len(self.started) < 200, "it runs away"
            while self.queue and len(self.started) < 200:
                self.run_next()
            self.poll()


@pytest.fixture
def bench(project):
    return Bench(project.folder)
