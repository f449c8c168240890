"""Record which configs arrived over HTTP. They are identified by their text, so a copy is no more trusted."""

from hashlib import sha256
from pathlib import Path

from pipecfg.spec.document import Document
from pipecfg.spec.model import Config


class SavedConfigs:
    """The set of configs that were saved over HTTP, as one marker file for each."""

    def __init__(self, home: Path) -> None:
        self._folder = home / "saved"

    def add(self, config: Config) -> None:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        self._marker(config.document).touch()

    def __contains__(self, config: Config) -> bool:
        """A config that includes a saved file is no more trusted than that file."""
        return any(self._marker(each).exists() for each in (config.document, *config.included.values()))

    def _marker(self, document: Document) -> Path:
        return self._folder / sha256("\n".join(document.lines).encode()).hexdigest()
