"""Copies of large arguments that a loop's calls take over from one another, as long as none has changed them."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any

LARGE = 200  # entries
_IMMUTABLE = (str, int, float, bytes, type(None), date, time, timedelta, Decimal)


@dataclass
class _Copy:
    original: object
    value: object = None
    is_intact: bool = False
    can_be_watched: bool = True


def _watched_class(kind: type, *methods: str) -> type:
    """Return a subclass whose `methods` mark the copy as changed. A copy or pickle of it is of the plain kind."""

    def marking(method: Callable[..., object]) -> Callable[..., object]:
        def change(self: Any, /, *arguments: object, **named: object) -> object:
            if hasattr(self, "_copy"):
                self._copy.is_intact = False
            return method(self, *arguments, **named)

        return change

    members = {name: marking(getattr(kind, name)) for name in ("__setitem__", "__delitem__", "pop", "clear", *methods)}
    return type(kind.__name__, (kind,), {**members, "__reduce_ex__": lambda self, _: (kind, (kind(self),))})


_Dict = _watched_class(dict, "__ior__", "popitem", "setdefault", "update")
_List = _watched_class(list, "__iadd__", "__imul__", "append", "extend", "insert", "remove", "reverse", "sort")


def _watched(value: object, copy: _Copy) -> object:
    if type(value) is dict:
        result = _Dict({key: _watched(item, copy) for key, item in value.items()})
    elif type(value) is list:
        result = _List([_watched(item, copy) for item in value])
    else:
        items = value if isinstance(value, tuple) else [value]
        copy.can_be_watched &= all(isinstance(item, _IMMUTABLE) for item in items)
        return value
    result._copy = copy
    return result


def is_large(value: object) -> bool:
    """Return whether it is a large list or mapping, or a mapping that holds one."""
    if not isinstance(value, dict | list):
        return False
    parts = value.values() if isinstance(value, dict) else ()
    return len(value) >= LARGE or any(isinstance(part, dict | list) and len(part) >= LARGE for part in parts)


class Copies(threading.local):
    """The last copy of each of a step's large arguments. Each thread has its own."""

    def __init__(self) -> None:
        self._last: dict[str, _Copy] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Copies, ()

    def of(self, name: str, original: object, make: Callable[[], object]) -> object:
        """Return `make()`, which copies `original`, or an earlier result that is still as it was made."""
        copy = self._last.get(name)
        if copy is None or copy.original is not original:  # a step that runs once gets plain types
            self._last[name] = _Copy(original)
            return make()
        if not copy.can_be_watched:
            return make()
        if not copy.is_intact:
            self._last[name] = copy = _Copy(original, is_intact=True)
            try:
                copy.value = _watched(make(), copy)
            except RecursionError:  # it holds itself
                copy.can_be_watched = False
                return make()
        return copy.value
