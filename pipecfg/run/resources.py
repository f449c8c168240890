"""What a run opens at first use and always closes: its resources, and its event loop."""

import threading
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from pipecfg.bind.values import Shared

if TYPE_CHECKING:
    from pipecfg.run.event_loop import Loop

Factory = Callable[[], Any]
Wait = Callable[[Awaitable[Any]], Any]


class Resources(Mapping[str, Shared]):
    def __init__(self, factories: Mapping[str, Factory], wait: Wait | None = None) -> None:
        """A factory gives a context manager, plain or async, or else the resource itself. `wait` is a loop's to use."""
        self.factories, self._wait = dict(factories), wait
        self._loop: Loop | None = None
        self._opened: dict[str, Shared] = {}
        self._closing, self._opening, self._starting = ExitStack(), threading.RLock(), threading.Lock()

    def __getitem__(self, name: str) -> Shared:
        if name not in self._opened:
            with self._opening:
                if name not in self._opened:
                    self._opened[name] = Shared(self._entered(self.factories[name]()))
        return self._opened[name]

    def _entered(self, made: Any) -> Any:
        if isinstance(made, Awaitable) and not hasattr(made, "__aenter__"):
            made = self.wait(made)
        if hasattr(made, "__enter__") and not hasattr(made, "__aenter__"):
            return self._closing.enter_context(made)
        if not hasattr(made, "__aenter__"):
            return made
        opened = self.wait(made.__aenter__())
        self._closing.push(lambda *failure: self.wait(made.__aexit__(*failure)))
        return opened

    def wait(self, awaitable: Awaitable[Any]) -> Any:
        with self._starting:
            if self._wait is None:
                from pipecfg.run.event_loop import Loop

                self._loop = Loop()
                self._wait = self._loop.wait
        return self._wait(awaitable)

    def close(self, failure: BaseException | None) -> None:
        """Each resource is told of the failure, so that it can roll back, but cannot hide it."""
        try:
            told = (None, None, None) if failure is None else (type(failure), failure, failure.__traceback__)
            self._closing.__exit__(*told)
        finally:
            self._opened.clear()
            if self._loop:
                self._loop.close()

    def __contains__(self, name: object) -> bool:
        return name in self.factories

    def __iter__(self) -> Iterator[str]:
        return iter(self.factories)

    def __len__(self) -> int:
        return len(self.factories)
