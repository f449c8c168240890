import threading

import pytest

from pipecfg.protocols import TimedOut, awaited_work, waited_for
from pipecfg.run import threads


def test_work_whose_thread_has_died_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(threads, "GRACE", 0.01)
    never_left, wake = waited_for("a write"), threading.Event()
    token = awaited_work.set(({},))
    try:
        threads.StoppableThread(never_left.__enter__).join()
        sleeper = threads.StoppableThread(lambda: wake.wait(30))
        with pytest.raises(TimedOut):
            threads.wait_for([sleeper], until=0)
        assert sleeper.is_alive()
    finally:
        wake.set()
        awaited_work.reset(token)
