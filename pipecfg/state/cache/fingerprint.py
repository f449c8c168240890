"""Fingerprints: short texts that differ whenever a value's content or exact type does.

Code is a value too. The user's code is followed into all that it uses; a library is identified by name and version.
"""

import io
import os
import sys
import typing
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from copyreg import dispatch_table
from dataclasses import fields
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec, resolve_name
from pathlib import Path, PurePath
from types import FunctionType, MappingProxyType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from pipecfg.bind.user_modules import is_own_code
from pipecfg.bind.values import Shared, frame_of
from pipecfg.protocols import Table
from pipecfg.state.cache.bytecode import code_usage, stable_repr
from pipecfg.state.cache.digests import Uncacheable, bytes_digest, digest

_SCALAR_TYPES = (type(None), bool, float, complex)
_IGNORED_MEMBERS = {"_abc_impl", "__dict__", "__weakref__", "__firstlineno__", "__signature__", "__slotnames__"}
_PYDANTIC_MEMBERS = ("__pydantic_fields__", "__pydantic_decorators__")  # the rest is made from these
_SHELL_VARIABLES = ("_", "OLDPWD", "SHLVL")


class Fingerprint:
    """Call it with a value to get the fingerprint. It also collects the texts, names and tables that it visits."""

    def __init__(self) -> None:
        self.texts: set[str] = set()  # any of which may name a file
        self.names: set[str] = set()  # in the user's code
        self.folders: set[Path] = set()  # of the user's code
        self.tables: list[Table] = []
        self._visiting: dict[int, int] = {}
        self._code_digests: dict[int, tuple[object, str]] = {}

    def __call__(self, value: Any) -> str:
        cls = type(value)
        if cls is str:
            self.texts.add(value)
            return repr(value)
        if cls in _SCALAR_TYPES or cls is int:
            return hex(value) if cls is int else repr(value)
        if id(value) in self._code_digests:
            return self._code_digests[id(value)][1]
        if id(value) in self._visiting:
            return f"itself {self._visiting[id(value)]}"
        self._visiting[id(value)] = len(self._visiting)
        try:
            result = digest(cls.__name__, *self._parts(value))
        except RecursionError:
            raise Uncacheable("a value is nested too deeply") from None
        finally:
            del self._visiting[id(value)]
        if isinstance(value, FunctionType | type):
            self._code_digests[id(value)] = value, result
        return result

    def _parts(self, value: Any) -> list[str]:
        cls = type(value)
        if cls in (list, tuple):
            return list(map(self, value))
        if cls in (dict, MappingProxyType):
            return [self(part) for pair in value.items() for part in pair]
        if cls in (set, frozenset):
            return sorted(map(self, value))
        if cls in (bytes, bytearray):
            return [bytes_digest(value)]
        if isinstance(value, Table) or frame_of(cls):
            from pipecfg.state.cache.table_digests import table_parts

            self.tables += [value] if isinstance(value, Table) else []
            return table_parts(value, Fingerprint())
        if isinstance(value, PurePath):
            return [self(str(value))]
        if isinstance(value, FunctionType):
            return self._function_parts(value)
        if isinstance(value, type):
            return self._class_parts(value)
        if isinstance(value, ModuleType):
            return self._module_parts(value)
        if isinstance(value, MethodType):
            return [self(value.__func__), self(value.__self__)]
        if isinstance(value, staticmethod | classmethod):
            return [self(value.__func__)]
        if isinstance(value, property):
            return [self((value.fget, value.fset, value.fdel))]
        if isinstance(value, cached_property):
            return [self(value.func)]
        if isinstance(value, MemberDescriptorType):
            return [value.__name__]
        if typing.get_origin(value):
            return [self(typing.get_origin(value)), self(typing.get_args(value))]
        if isinstance(value, typing.TypeVar | typing.ForwardRef):
            return [repr(value)]
        if value is os.environ:
            return [_environment_digest()]
        return self._object_parts(value)

    def _object_parts(self, value: Any) -> list[str]:
        """Describe an object by its pickle state. One that has none, such as a connection, is uncacheable."""
        cls = type(value)
        uncacheable = Uncacheable(f"it uses a {cls.__name__}, which cannot be compared with an earlier one")
        if isinstance(value, Shared | Iterator | io.IOBase):
            if value is sys.stdout or value is sys.stderr:
                return []
            raise uncacheable
        reduce: Callable[[Any], Any] = dispatch_table.get(cls) or (lambda value: value.__reduce_ex__(4))
        try:
            state = reduce(value)
        except Exception:
            raise uncacheable from None
        if isinstance(state, str):  # it is known by its name
            return [state, str(getattr(value, "__module__", "")), self(getattr(value, "__wrapped__", None))]
        parts = [list(part) if isinstance(part, Iterator) else part for part in state]
        return [self(cls), self(parts), self(getattr(value, "__wrapped__", None))]

    def _function_parts(self, function: FunctionType) -> list[str]:
        code = function.__code__
        is_user_code = is_own_code(code.co_filename)
        parts = [str(function.__globals__.get("__name__")) * (not is_user_code), stable_repr(code)]
        if not is_user_code and "<locals>" not in code.co_qualname:
            return parts
        cells = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it is still empty
                cells.append(cell.cell_contents)
        if not is_user_code:  # a decorator's wrapper
            wrapped = getattr(function, "__wrapped__", None)
            return parts if wrapped and _is_library_function(wrapped) else [*parts, self(cells), self(wrapped)]
        uses = code_usage(code)
        self.texts |= uses.texts
        self.names |= uses.names
        self.folders.add(Path(code.co_filename).absolute().parent)
        parts += map(self, (cells, function.__defaults__, function.__kwdefaults__, vars(function)))
        parts += (self._global_digest(function.__globals__, *path) for path in sorted(uses.globals))
        parts += (self._import_digest(function, name, from_names) for name, from_names in sorted(uses.imports))
        return [*parts, _environment_digest()] if {"environ", "getenv", "expandvars"} & uses.names else parts

    def _global_digest(self, names: Mapping[str, object], name: str, *attributes: str) -> str:
        if name not in names and name in ("eval", "exec", "globals"):
            raise Uncacheable(f"its code calls {name}(), so what it uses cannot be told")
        if name not in names or name == "__file__":
            return "built in"
        value = names[name]
        if value is sys and attributes[:1] in (("modules",), ("argv",), ("stdin",)):
            raise Uncacheable(f"its code uses sys.{attributes[0]}")
        if isinstance(value, ModuleType) and _is_user_module(value) and attributes and attributes[0] in vars(value):
            return self._global_digest(vars(value), *attributes)
        return self(value)

    def _import_digest(self, function: FunctionType, name: str, from_names: tuple[str, ...]) -> str:
        """Fingerprint an import inside a function, without importing a library."""
        try:
            name = resolve_name(name, function.__globals__.get("__package__"))
            top = name.partition(".")[0]
            if (spec := find_spec(top)) is None:
                return "missing"
            locations = spec.submodule_search_locations or ([str(spec.origin)] if spec.has_location else [])
            if not any(is_own_code(os.path.join(location, "")) for location in locations):
                return name
            module = __import__(name, fromlist=from_names) if from_names else import_module(name)
        except Exception as error:
            raise Uncacheable(f"its code imports {name}, which fails: {error}") from error
        return (
            "".join(self._global_digest(vars(module), each) for each in from_names)
            if from_names
            else self(sys.modules[top])
        )

    def _module_parts(self, module: ModuleType) -> list[str]:
        if not _is_user_module(module):
            return [module.__name__, str(vars(module).get("__version__"))]
        names = {name: value for name, value in vars(module).items() if not name.startswith("__")}
        return [self(dict(sorted(names.items()))), self(vars(module).get("__getattr__"))]

    def _class_parts(self, cls: type) -> list[str]:
        module = sys.modules.get(cls.__module__)
        is_mutable = not cls.__flags__ & 1 << 8 and cls.__flags__ & 1 << 9  # written in Python
        is_named_there = module and getattr(module, cls.__qualname__.partition(".")[0], None) is not None
        if not is_mutable or (module and not _is_user_module(module) and is_named_there):
            return [cls.__module__, cls.__qualname__]
        members = {
            name: member
            for name, member in vars(cls).items()
            if name not in (*_IGNORED_MEMBERS, "__module__")
            if name in _PYDANTIC_MEMBERS or not name.startswith("__pydantic_")
        }
        if private := members.get("__private_attributes__"):  # pydantic notes more in these as they are used
            members["__private_attributes__"] = {name: (p.default, p.default_factory) for name, p in private.items()}
        if validators := members.get("__pydantic_decorators__"):  # each also has the address of its class
            groups = (getattr(validators, each.name) for each in fields(validators))
            members["__pydantic_decorators__"] = [(name, each.info) for group in groups for name, each in group.items()]
        if "_member_map_" in members:  # an enumeration's members are known by their values alone
            members["values"] = [vars(each) for each in members["_member_map_"].values()]
        return [cls.__qualname__, self(cls.__bases__), self(type(cls)), self(members)]


def _is_user_module(module: ModuleType) -> bool:
    """Return whether the module is the user's code. A notebook's module has no file."""
    names = vars(module)
    if file := names.get("__file__"):
        return is_own_code(file)
    if locations := list(names.get("__path__") or ()):
        return any(is_own_code(os.path.join(location, "")) for location in locations)
    return module.__name__.partition(".")[0] not in sys.stdlib_module_names


def _is_library_function(function: object) -> bool:
    code = getattr(function, "__code__", None)
    return code is not None and not is_own_code(code.co_filename) and "<locals>" not in code.co_qualname


def _environment_digest() -> str:
    return digest(*(f"{name}={value}" for name, value in sorted(os.environ.items()) if name not in _SHELL_VARIABLES))
