"""Which configs arrived over HTTP. They are known by their text, so a copy or a new name changes nothing."""

from hashlib import sha256
from pathlib import Path

from pipecfg.spec.model import Config


class Saved:
    def __init__(self, home: Path) -> None:
        self._marks = home / "saved"

    def add(self, config: Config) -> None:
        self._marks.mkdir(mode=0o700, exist_ok=True)
        self._mark(config).touch()

    def __contains__(self, config: Config) -> bool:
        return self._mark(config).exists()

    def _mark(self, config: Config) -> Path:
        return self._marks / sha256("\n".join(config.document.lines).encode()).hexdigest()
