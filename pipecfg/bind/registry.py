"""Strategies by name. The standard ones and those of other packages are imported at first use."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from importlib import import_module
from typing import Any

from pipecfg.bind.signature import Strategy, strategy_of
from pipecfg.errors import UsageError
from pipecfg.security.confinement import guard

Loader = Callable[[], Callable[..., Any]]


class Registry:
    def __init__(self, standard: Mapping[str, str], resource_types: Mapping[str, str] = {}) -> None:
        """Both map each name to the module that has a function of that name."""
        self._standard = {name: partial(_function, module, name) for name, module in standard.items()}
        self.resource_types = resource_types
        self.resource_stand_ins: dict[str, Strategy] = {}
        self._strategies: dict[str, Strategy] = {}
        self._qualified: dict[str, Strategy] = {}  # as MODULE.name, which is not listed
        self._registered: set[str] = set()

    def register(self, strategy: Strategy) -> None:
        self._strategies[strategy.name] = strategy
        self._registered.add(strategy.name)

    def offer(self, strategy: Strategy, module: str) -> None:
        """Add a strategy from the config's modules, which gives way to one that the program registers."""
        self._qualified[f"{module}.{strategy.name}"] = strategy
        if strategy.name not in self._registered:
            self._strategies[strategy.name] = strategy

    def inherit(self, other: "Registry") -> None:
        """Take over what the program has registered."""
        self.resource_stand_ins |= other.resource_stand_ins
        for name in other._registered:
            self.register(other[name])

    def resource_type(self, name: str) -> Strategy:
        if name in self.resource_stand_ins:
            return self.resource_stand_ins[name]
        if name not in self.resource_types:
            known = ", ".join(self.resource_types)
            raise UsageError(f"unknown type of resource '{name}' (there are: {known})", name, self.resource_types)
        return strategy_of(_function(self.resource_types[name], name), name, input=False)

    def names(self) -> list[str]:
        return sorted({*self._strategies, *self._standard, *self._installed})

    def __contains__(self, name: str) -> bool:
        return name in {*self._strategies, *self._qualified, *self._standard} or name in self._installed

    def __getitem__(self, name: str) -> Strategy:
        if name not in self._strategies:
            if name in self._qualified:
                return self._qualified[name]
            load = self._standard.get(name) or self._installed.get(name)
            if load is None:
                raise UsageError(
                    f"unknown strategy '{name}'", name, [*self.names(), *(self._qualified if "." in name else ())]
                )
            if name not in self._standard:
                guard().plugin(name)
            try:
                function = load()
            except ImportError as error:
                raise UsageError(f"the strategy '{name}' cannot be loaded: {error}", name) from error
            self._strategies[name] = strategy_of(function, name)
        return self._strategies[name]

    @cached_property
    def _installed(self) -> dict[str, Loader]:
        from importlib.metadata import entry_points

        return {entry.name: entry.load for entry in entry_points(group="pipecfg.strategies")}


def _function(module: str, name: str) -> Any:
    return getattr(import_module(module), name)
