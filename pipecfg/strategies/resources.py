"""The standard types of resource. Each is a function whose parameters are its settings."""

from typing import Any

from pipecfg.plugins import strategy


class Properties:
    """Values that steps share and change."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values

    def get(self, name: str, default: Any = None) -> Any:
        return self._values.get(name, default)

    def set(self, name: str, value: Any) -> None:
        self._values[name] = value


@strategy(takes_input=False)
def properties(*, values: dict[str, Any] | None = None) -> Properties:
    """Named values with `get` and `set`, which last for one run."""
    return Properties(values or {})
