"""The user's own modules, which a config lists under `strategies`.

Two projects may well have modules of one name, and Python has only one `sys.modules`. So a project's modules stand
there only while its run is the innermost one. While several runs are under way, each `import` in a project's code
first puts that project's modules in place. Runs that overlap share the modules of the files that they have in common.
Between runs, the modules of each project's latest run are lent to whoever asks for them, such as `pickle`.
"""

import builtins
import glob
import importlib.util
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from traceback import walk_stack
from types import CodeType, FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from pipecfg.bind.signature import is_step_class
from pipecfg.bind.tracebacks import is_user_file, user_frames
from pipecfg.errors import UsageError
from pipecfg.security.confinement import guard

# Known without an import, since it is asked for in the middle of one.
_STANDARD_LIBRARY = os.path.join(os.path.dirname(os.__file__), "")


def is_own_code(file: str) -> bool:
    """Return whether the file is the user's, and not installed."""
    return not file.startswith(_STANDARD_LIBRARY) and is_user_file(file)


def own_modules() -> list[ModuleType]:
    """Return the user's modules that the config or the program has imported."""
    files = ((module, getattr(module, "__dict__", {}).get("__file__")) for module in list(sys.modules.values()))
    return [module for module, file in files if isinstance(file, str) and file.endswith(".py") and is_own_code(file)]


class UserModules:
    """One run's imports of one project."""

    def __init__(self, folder: Path, listed: Sequence[str]) -> None:
        self._folder = folder
        beside = [(folder / name).parent for name in listed if name.endswith(".py")]
        self._roots = list(dict.fromkeys([*beside, folder])) if listed else []
        self._modules: dict[str, ModuleType] = {}
        self._sources: dict[str, bytes] = {}  # by file, as they were imported
        self._hidden: dict[str, ModuleType] = {}  # the program's modules of the same names, while ours are in place
        self._before: set[str] = set()  # the names in `sys.modules` before ours were put in place
        self._path: list[str] = []
        self._outdated: set[str] | None = None

    @contextmanager
    def importable(self, *, has_results: bool = False) -> Iterator[None]:
        """Within this block the project's modules can import their neighbours.

        With `has_results`, objects of their classes outlast the block, so they can be imported after it too.
        """
        if not self._roots:
            yield
            return
        _PROJECTS.enter(self)
        try:
            yield
        finally:
            _PROJECTS.leave(self, tuple(self._roots) if has_results else None)

    def functions(self, name: str) -> dict[str, Callable[..., Any]]:
        """Return the public functions and `Step` classes that a file or module defines."""
        try:
            with _PROJECTS.in_front(self):
                guard().module(name, self._folder)
                module = self._load_file(name) if name.endswith(".py") else self._import(name)
        except UsageError:
            raise
        except (Exception, SystemExit) as error:
            message = f"{name} cannot be imported: {type(error).__name__}: {error}\n{user_frames(error)}"
            raise UsageError(message.rstrip()) from error
        return {
            key: value
            for key, value in vars(module).items()
            if not key.startswith("_") and callable(value)
            if not isinstance(value, type) or (is_step_class(value) and not inspect.isabstract(value))
            if getattr(value, "__module__", None) == module.__name__ and hasattr(value, "__name__")
        }

    def files(self) -> list[str]:
        """Return paths and globs for the project's code, imported or not."""
        near = (f"{glob.escape(str(root))}/{pattern}" for root in self._roots for pattern in ("*.py", "*/*.py"))
        return [*near, *self._sources]

    def is_current(self) -> bool:
        """Return whether every imported file is still as it was."""
        return all(os.path.isfile(file) and Path(file).read_bytes() == text for file, text in self._sources.items())

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Find a module as Python would, for `sys.meta_path`."""
        spec = PathFinder.find_spec(name, path, target)
        if spec and type(spec.loader) is SourceFileLoader and is_own_code(spec.loader.path):
            spec.loader = _Loader(name, spec.loader.path, self._sources)
        return spec

    def owns(self, namespace: dict[str, Any]) -> bool:
        """Return whether these are the globals of one of the project's modules."""
        return getattr(self._modules.get(namespace.get("__name__", "")), "__dict__", None) is namespace

    def put_in_place(self, others: Sequence["UserModules"]) -> None:
        self._path = [str(root) for root in self._roots if guard().imports_from(root)]
        for other in others:
            self._share(other)
        entries = (entry for root in self._path if os.path.isdir(root) for entry in os.listdir(root))
        names = {entry.removesuffix(".py") for entry in entries}
        if self._outdated is None:
            self._outdated = self._outdated_imports(names)
        ours = {*self._modules, *self._outdated, *filter(self._is_other_projects, names)}
        clashing = [name for name in list(sys.modules) if name.partition(".")[0] in ours]
        self._hidden = {name: sys.modules.pop(name) for name in clashing}
        self._before = set(sys.modules)
        sys.modules.update(self._modules)
        sys.path[:0] = self._path
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def take_away(self) -> None:
        sys.meta_path.remove(self)
        new = {name: module for name, module in list(sys.modules.items()) if name not in self._before}
        self._modules |= {name: module for name, module in new.items() if self._holds(name.partition(".")[0])}
        for name in self._modules:
            sys.modules.pop(name, None)
        sys.modules.update(self._hidden)
        for entry in self._path:
            sys.path.remove(entry)

    def lend(self, name: str, path: Sequence[str] | None, callers: Sequence[dict[str, Any]]) -> ModuleSpec | None:
        """Find a module after the run: one that the run imported, or a neighbour that the project's code asks for."""
        is_ours = any(map(self.owns, callers))
        if module := self._modules.get(name):
            rival = None if is_ours else PathFinder.find_spec(name, path)
            is_other = rival and rival.origin and not _is_same_file(rival.origin, getattr(module, "__file__", None))
            return None if is_other else ModuleSpec(name, _Imported(module))  # type: ignore[arg-type]
        return self.find_spec(name, self._path) if is_ours and path is None else None

    def take_back(self, name: str) -> None:
        for each in [each for each in list(sys.modules) if each == name or each.startswith(f"{name}.")]:
            self._modules.setdefault(each, sys.modules.pop(each))

    def _outdated_imports(self, names: set[str]) -> set[str]:
        """Return the project's modules that the program itself has imported, if any of them was edited since."""
        held = {name for name in names & sys.modules.keys() if name != "__main__" and self._holds(name)}
        found = [(name.partition(".")[0], module) for name, module in list(sys.modules.items())] if held else []
        plain = [(name, module) for name, module in found if name in held and _is_plain_source(module)]
        sources = {module: Path(str(module.__file__)).read_bytes() for _, module in plain}
        self._sources |= {str(module.__file__): source for module, source in sources.items()}
        edited = [module for module, source in sources.items() if _was_edited(module, source)]
        return {name for name, _ in plain} if edited else set()

    def _share(self, other: "UserModules") -> None:
        """Take over the other run's modules that this one would import from the same files."""

        def is_same(name: str) -> bool:
            spec, theirs = PathFinder.find_spec(name, self._path), getattr(other._modules.get(name), "__file__", None)
            return bool(spec and _is_same_file(spec.origin, theirs))

        new = [name for name in other._modules.keys() - self._modules.keys() if is_same(name.partition(".")[0])]
        if new and other.is_current():
            self._modules |= {name: other._modules[name] for name in new}
            self._sources |= other._sources

    def _holds(self, name: str) -> bool:
        """Return whether the imported module or package of that name is in the project."""
        spec = getattr(sys.modules.get(name), "__spec__", None)
        places = (spec.submodule_search_locations or [spec.origin]) if spec else []
        return any(place and Path(os.path.realpath(place)).parent in self._real_roots() for place in places)

    def _real_roots(self) -> list[Path]:
        return [Path(os.path.realpath(root)) for root in self._roots]

    def _is_other_projects(self, name: str) -> bool:
        """Return whether the program has imported a module of the user's by that name from elsewhere."""
        file = getattr(sys.modules.get(name), "__file__", None)
        is_code = (
            any(os.path.isfile(root / each) for root in self._roots for each in _files_of(name)) if file else False
        )
        return bool(file) and is_code and name != "__main__" and is_own_code(str(file)) and not self._holds(name)

    def _import(self, name: str) -> ModuleType:
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if error.name and f"{name}.".startswith(f"{error.name}."):
                neighbours = [path.stem for path in self._folder.glob("*.py")]
                raise UsageError(f"there is no module '{name}'", name, neighbours) from None
            raise

    def _load_file(self, name: str) -> ModuleType:
        path = self._folder / name
        if not path.is_file():
            neighbours = [str(Path(name).with_name(each.name)) for each in path.parent.glob("*.py")]
            raise UsageError(f"there is no file '{name}'", name, neighbours)
        known = sys.modules.get(own_name := path.stem)
        while known or own_name in sys.stdlib_module_names:
            if known and _is_same_file(getattr(known, "__file__", None), str(path)):
                return known
            known = sys.modules.get(own_name := f"{own_name}_")
        spec = importlib.util.spec_from_file_location(
            own_name, path, loader=_Loader(own_name, str(path), self._sources)
        )
        assert spec and spec.loader
        module = sys.modules[own_name] = self._modules[own_name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[own_name], self._modules[own_name]
            raise
        return module


def _files_of(module: str) -> tuple[str, str]:
    return f"{module}.py", f"{module}/__init__.py"


def _is_same_file(one: str | None, other: str | None) -> bool:
    return bool(one and other and os.path.realpath(one) == os.path.realpath(other))


def _is_plain_source(module: ModuleType) -> bool:
    loader = getattr(module, "__loader__", None)
    return type(loader) is SourceFileLoader and is_own_code(loader.path) and os.path.isfile(loader.path)


_FIRST_SEEN: WeakKeyDictionary[ModuleType, tuple[object, bytes | None]] = WeakKeyDictionary()


def _was_edited(module: ModuleType, source: bytes) -> bool:
    """Return whether the module's file has changed since the program imported it.

    Python keeps no source. So the first time, the module's functions are compared with those in the file.
    """
    if module not in _FIRST_SEEN or _FIRST_SEEN[module][0] is not module.__spec__:  # a reload gives a new spec
        codes = (each.__code__ for each in list(vars(module).values()) if type(each) is FunctionType)
        own = [code for code in codes if code.co_filename == module.__file__ and "." not in code.co_qualname]
        try:
            on_disk = compile(source, str(module.__file__), "exec", dont_inherit=True).co_consts
        except (SyntaxError, ValueError):
            return True
        _FIRST_SEEN[module] = module.__spec__, source if all(code in on_disk for code in own) else None
    return _FIRST_SEEN[module][1] != source


class _Imported:
    """Gives a module that has been imported before."""

    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = self._module


class _Loader(SourceFileLoader):
    """Reads no .pyc file, which Python trusts while its source has the same size and time, as an edit may keep."""

    def __init__(self, name: str, path: str, sources: dict[str, bytes]) -> None:
        super().__init__(name, path)
        self._sources = sources

    def get_code(self, fullname: str) -> CodeType:
        source = self._sources[self.path] = self.get_data(self.path)
        return compile(source, self.path, "exec", dont_inherit=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return SourceFileLoader, (self.name, self.path)


class _Projects:
    """The projects whose runs are under way in this process. The last one's modules are in place."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._running: list[UserModules] = []
        self._in_place: UserModules | None = None
        self._plain: list[Any] = []  # what `_IMPORTERS` name, while they are replaced
        self._finished: dict[object, UserModules] = {}  # each project's latest run with results; the latest is last
        self._lent: dict[str, UserModules] = {}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Find a finished run's module while no run is under way, for `sys.meta_path`."""
        if self._running or target:
            return None
        namespaces = (frame.f_globals for frame, _ in walk_stack(sys._getframe()))
        callers = [each for each in namespaces if isinstance(each.get("__loader__"), _Loader)]
        latest_first = list(self._finished.values())[::-1]
        for project in sorted(latest_first, key=lambda each: not any(map(each.owns, callers))):
            if spec := project.lend(name, path, callers):
                self._lent[name] = project
                return spec
        return None

    def enter(self, project: UserModules) -> None:
        with self._lock:
            self._take_back()
            self._running.append(project)
            # A run on another thread may get company in the middle of an import, so it is guarded from its start.
            if not self._plain and (len(self._running) > 1 or threading.current_thread() != threading.main_thread()):
                self._plain = [getattr(holder, name) for holder, name in _IMPORTERS]
                for (holder, name), plain in zip(_IMPORTERS, self._plain, strict=True):
                    setattr(holder, name, partial(self._import, plain))
            self._switch_to(project)
            importlib.invalidate_caches()

    def _take_back(self) -> None:
        while self._lent:
            name, lender = self._lent.popitem()
            lender.take_back(name)

    def leave(self, project: UserModules, keep_as: object = None) -> None:
        with self._lock:
            if keep_as:
                self._finished.pop(keep_as, None)
                self._finished[keep_as] = project
                if self not in sys.meta_path:
                    sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
            self._running.remove(project)
            self._switch_to(self._running[-1] if self._running else None)
            if self._plain and not self._running:
                for (holder, name), plain in zip(_IMPORTERS, self._plain, strict=True):
                    setattr(holder, name, plain)
                self._plain = []

    @contextmanager
    def in_front(self, project: UserModules) -> Iterator[None]:
        with self._lock:
            before = self._in_place
            self._switch_to(project)
            try:
                yield
            finally:
                self._switch_to(before)

    def _switch_to(self, project: UserModules | None) -> None:
        if project is not self._in_place:
            if self._in_place:
                self._in_place.take_away()
            self._in_place = project
            if project:
                project.put_in_place(self._running)

    def _import(self, plain: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
        caller = sys._getframe(1)
        namespace = (caller.f_back or caller if caller.f_globals is vars(importlib) else caller).f_globals
        if isinstance(namespace.get("__loader__"), _Loader):
            with self._lock:
                owners = [each for each in self._running if each.owns(namespace)]
                if owners and self._in_place not in owners:
                    with self.in_front(owners[-1]):
                        return plain(*arguments, **named)
                return plain(*arguments, **named)
        return plain(*arguments, **named)


# Behind the `import` statement, and behind `importlib.import_module`.
_IMPORTERS = [(builtins, "__import__"), (sys.modules["_frozen_importlib"], "_gcd_import")]
_PROJECTS = _Projects()
