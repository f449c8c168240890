"""The user's own modules, which the config lists under `strategies`."""

import glob
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from toolz import keyfilter, unique

from pipecfg.bind.signature import is_step_class
from pipecfg.bind.tracebacks import is_user_file, user_frames
from pipecfg.errors import UsageError
from pipecfg.security.confinement import guard

# Known without an import, since it is asked for in the middle of one.
_STANDARD_LIBRARY = os.path.join(os.path.dirname(os.__file__), "")


def is_own_code(file: str) -> bool:
    """Whether it is the user's, and not installed."""
    installed = "site-packages" in file or "dist-packages" in file or file.startswith(_STANDARD_LIBRARY)
    return not installed and is_user_file(file)


def own_modules() -> list[ModuleType]:
    """The user's modules that have been imported, by the config or by the program."""
    files = ((module, getattr(module, "__dict__", {}).get("__file__")) for module in list(sys.modules.values()))
    return [module for module, file in files if isinstance(file, str) and file.endswith(".py") and is_own_code(file)]


class _FromSource(SourceFileLoader):
    """Python trusts a .pyc file while its source has the same size and time, which an edit may keep."""

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if spec and type(spec.loader) is SourceFileLoader and is_own_code(spec.loader.path):
            spec.loader = _FromSource(name, spec.loader.path)
        return spec


class Modules:
    """Keeps one project's modules apart from another's, which may well have the same names."""

    def __init__(self, folder: Path, listed: list[str]) -> None:
        self._folder = folder
        beside = [(folder / name).parent for name in listed if name.endswith(".py")]
        self._roots = list(unique([*beside, folder])) if listed else []
        self._own: dict[str, ModuleType] = {}

    @contextmanager
    def importable(self) -> Iterator[None]:
        """Within this block the project's modules can import their neighbours."""
        if not self._roots:
            yield
            return
        entries = [str(root) for root in self._roots if guard().imports_from(root)]
        shadowed = keyfilter(self._own.__contains__, dict(sys.modules))
        before = set(sys.modules) - set(shadowed)
        sys.modules.update(self._own)
        sys.path[:0] = entries
        sys.meta_path.insert(sys.meta_path.index(PathFinder), finder := _Finder())
        importlib.invalidate_caches()
        try:
            yield
        finally:
            sys.meta_path.remove(finder)
            new = {name: module for name, module in list(sys.modules.items()) if name not in before}
            self._own |= {name: module for name, module in new.items() if self._is_local(name, module)}
            for name in self._own:
                sys.modules.pop(name, None)
            sys.modules.update(shadowed)
            for entry in entries:
                sys.path.remove(entry)

    def places(self) -> list[str]:
        """Paths and globs for the project's code, imported or not."""
        near = (f"{glob.escape(str(root))}/{pattern}" for root in self._roots for pattern in ("*.py", "*/*.py"))
        return [*near, *(file for module in self._own.values() if (file := getattr(module, "__file__", None)))]

    def _is_local(self, name: str, module: ModuleType) -> bool:
        top = sys.modules.get(name.partition(".")[0], module)
        spec = getattr(top, "__spec__", None)
        places = (spec.submodule_search_locations or [spec.origin]) if spec else []
        return any(place and Path(place).parent in self._roots for place in places)

    def functions(self, name: str) -> dict[str, Callable[..., Any]]:
        """The public functions and `Step` classes that a file or module defines."""
        guard().module(name, self._folder)
        try:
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
        known = sys.modules.get(path.stem)
        if known and getattr(known, "__file__", None) == str(path):
            return known
        taken = known or path.stem in sys.stdlib_module_names
        own_name = f"{path.stem}_{id(self)}" if taken else path.stem
        spec = importlib.util.spec_from_file_location(own_name, path, loader=_FromSource(own_name, str(path)))
        assert spec and spec.loader
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[spec.name]
            raise
        return module
