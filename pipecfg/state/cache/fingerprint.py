"""Fingerprints: short texts that differ whenever a value's content or exact type does.

Code is a value too. The user's functions are followed into the globals that they name, whose values their source
does not tell; a library is identified by name and version.
"""

import io
import os
import re
import sys
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from copyreg import dispatch_table
from dataclasses import fields
from functools import cache, cached_property
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MappingProxyType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from pipecfg.bind.user_modules import is_own_code
from pipecfg.bind.values import Shared, frame_of
from pipecfg.protocols import Table
from pipecfg.state.cache.digests import Uncacheable, bytes_digest, digest

_SCALAR_TYPES = (type(None), bool, float, complex)
_IGNORED_MEMBERS = {"_abc_impl", "__dict__", "__weakref__", "__firstlineno__", "__signature__", "__slotnames__"}
_PYDANTIC_MEMBERS = ("__pydantic_fields__", "__pydantic_decorators__")  # the rest is made from these
_MEMOISED = type(cache(id))
_SHELL_VARIABLES = ("_", "OLDPWD", "SHLVL")


class Fingerprint:
    """Call it with a value to get the fingerprint. It also collects the texts, names and tables that it visits."""

    def __init__(self, modules: Sequence[ModuleType] = ()) -> None:
        """`modules` are those of the user's that an import inside a function may refer to."""
        self._modules = modules
        self.libraries: set[str] = set()  # of which the user's code has a module, a class or a function
        self.is_memoised = False  # whether a function holds results of earlier calls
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
        if isinstance(value, ModuleType) or callable(value):
            module = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
            self.libraries.add(str(module).partition(".")[0].lstrip("_"))
        if cls is _MEMOISED and is_own_code(getattr(getattr(value.__wrapped__, "__code__", None), "co_filename", "")):
            self.is_memoised |= value.cache_info().currsize > 0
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
            return [environment_digest()]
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
        parts = [str(function.__globals__.get("__name__")) * (not is_user_code), _stable_repr(code)]
        if not is_user_code and "<locals>" not in code.co_qualname:
            return parts
        cells = []
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it is still empty
                cells.append(cell.cell_contents)
        if not is_user_code:  # a decorator's wrapper
            wrapped = getattr(function, "__wrapped__", None)
            return parts if wrapped and _is_library_function(wrapped) else [*parts, self(cells), self(wrapped)]
        names, texts = _names_and_texts(code)
        self.texts |= texts
        self.names |= names
        self.folders.add(Path(code.co_filename).absolute().parent)
        if "sys" in names and (unseen := names & {"argv", "stdin"}):
            raise Uncacheable(f"its code uses sys.{min(unseen)}")
        if names & {"eval", "exec", "query", "getattr"}:  # which can reach a global that a text names
            names |= {word for text in texts for word in re.findall(r"\w+", text)}
        if "globals" in names or {"sys", "modules"} <= names:
            raise Uncacheable("its code looks up globals or modules by name, so what it uses cannot be told")
        words = {word for name in names | texts for word in name.split(".")}
        imported = [each for each in self._modules if each.__name__.rpartition(".")[2] in words]
        parts += map(self, (cells, function.__defaults__, function.__kwdefaults__, vars(function)))
        return [*parts, *self._named_parts([function.__globals__, *map(vars, imported)], names)]

    def _named_parts(self, namespaces: list[Mapping[str, Any]], names: set[str]) -> Iterator[str]:
        """Fingerprint what has one of the names in the namespaces, or in the user's modules that they lead to."""
        for namespace in namespaces:  # which grow meanwhile
            for name in sorted(name for name in names if name in namespace and not name.startswith("__")):
                value = namespace[name]
                if not (isinstance(value, ModuleType) and _is_user_module(value)):
                    yield f"{name}={self(value)}"
                elif not any(vars(value) is each for each in namespaces):
                    namespaces.append(vars(value))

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


def _names_and_texts(constant: object) -> tuple[set[str], set[str]]:
    """Return the names and the strings in a code object, and in those nested in it."""
    names, texts = set[str](), {constant} if isinstance(constant, str) else set()
    if isinstance(constant, CodeType):
        names, constant = set(constant.co_names), constant.co_consts
    for inner_names, inner_texts in map(_names_and_texts, constant if isinstance(constant, tuple | frozenset) else ()):
        names |= inner_names
        texts |= inner_texts
    return names, texts


def _stable_repr(constant: object) -> str:
    """Return a repr of a code object that is the same in every process. A notebook's function has no source file."""
    if isinstance(constant, CodeType):
        code = constant
        counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
        names = code.co_name, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
        return repr((code.co_code, code.co_exceptiontable, counts, names, _stable_repr(code.co_consts)))
    if isinstance(constant, tuple):
        return f"({', '.join(map(_stable_repr, constant))})"
    return (
        f"{{{', '.join(sorted(map(_stable_repr, constant)))}}}" if isinstance(constant, frozenset) else repr(constant)
    )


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


def environment_digest() -> str:
    return digest(*(f"{name}={value}" for name, value in sorted(os.environ.items()) if name not in _SHELL_VARIABLES))
