"""The other version of a pipeline that `pipecfg diff --base` runs: another config, or the config at a git revision."""

import os
import subprocess
from dataclasses import replace
from pathlib import Path

from pipecfg.errors import ConfigError, Refused
from pipecfg.security.confinement import guard
from pipecfg.spec.document import read_text
from pipecfg.spec.load import load, load_text
from pipecfg.spec.model import Config

_CODE = (b".yaml", b".yml", b".py", b".sql")


class Version:
    """A config with its own modules, SQL files and nested configs, whose paths start where those of `current` do."""

    def __init__(self, current: Config, base: str | Path, scratch: Path) -> None:
        if guard().confines:
            raise Refused("a confined run cannot be compared with another version")
        self._current, self._base = current, str(base)
        if os.path.isfile(base):
            file, label = Path(base).absolute(), str(base)
        else:
            file, label = self._check_out(scratch) / Path(current.document.file).name, f"{base}:{current.document.file}"
            if not file.is_file():
                raise self._fault(f"the revision '{base}' has no {file.name} in this folder")
        self._folder = file.parent
        self.config = replace(self._load(file, label, current.folder), known_as=current.key)

    def load_nested(self, path: str) -> Config:
        """Return a config that a step runs, as this version has it."""
        file = Path(os.path.normpath(self._folder / os.path.relpath(path, self._current.folder)))
        return self._load(file, path, Path(path).absolute().parent) if file.is_file() else load(path)

    def _load(self, file: Path, label: str, folder: Path) -> Config:
        config = load_text(read_text(file), label, file.parent)
        return replace(config, folder=folder, modules_folder=file.parent)

    def _check_out(self, scratch: Path) -> Path:
        """Copy the revision's configs and code to a folder, and return the current config's place in that."""
        inner = os.fsdecode(self._git("rev-parse", "--show-prefix").rstrip(b"\n"))
        tree = self._git("rev-parse", "--verify", "--end-of-options", f"{self._base}^{{tree}}").decode().strip()
        entries = (
            entry.split(b"\t", 1) for entry in self._git("ls-tree", "-rz", "--full-tree", tree).split(b"\0")[:-1]
        )
        files = {name: facts.split()[2] for facts, name in entries if name.endswith(_CODE) and facts.startswith(b"100")}
        contents, start = self._git("cat-file", "--batch", input=b"".join(id + b"\n" for id in files.values())), 0
        for name in files:
            header = contents[start : contents.index(b"\n", start) + 1]
            start, size = start + len(header), int(header.split()[2])
            if (file := scratch / os.fsdecode(name)).resolve().is_relative_to(scratch.resolve()):
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(contents[start : start + size])
            start += size + 1
        return scratch / inner

    def _git(self, *arguments: str, input: bytes = b"") -> bytes:
        try:
            done = subprocess.run(["git", *arguments], cwd=self._current.folder, input=input, capture_output=True)
        except OSError as error:
            raise self._fault(f"there is no file '{self._base}', and git cannot be run: {error.strerror}") from None
        if done.returncode:
            reason = done.stderr.decode(errors="replace").strip().partition("\n")[0].removeprefix("fatal: ")
            reason = "" if "--verify" in arguments else f" ({reason})"
            raise self._fault(f"'{self._base}' is neither a config file nor a git revision{reason}")
        return done.stdout

    def _fault(self, message: str) -> ConfigError:
        return ConfigError([self._current.document.fault(None, f"--base: {message}")])
