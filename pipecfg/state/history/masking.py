"""Users' text as history may keep it."""

import re
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy

from pipecfg.errors import CREDENTIAL, UsageError
from pipecfg.security.redaction import MASK, Secrets
from pipecfg.spec.scalars import as_text

_URL_CUT_SHORT = r"(://[^\s:/@]*:)[^\s@]*…"  # before the @ by which its password would be known
_CREDENTIAL_ENTRY = rf"""(?i)((?:{CREDENTIAL})[\w-]*["']?: +)(?![^,}}\n]*\$\{{|[\[{{])("[^"\n]*"|'[^'\n]*'|[^,}}\n]+)"""


class Mask:
    """Hides what the run has read as a secret so far, and what the config shows that it might have read."""

    def __init__(self, secrets: Secrets, config: str, overrides: Mapping[str, object]) -> None:
        self._secrets, self._done = deepcopy(secrets), dict[str, str]()
        for name in re.findall(r"secret\(\W*(\w+)", config) if "secret(" in config else ():
            with suppress(UsageError):  # it is not set, or may not be read
                self._secrets.read(name)
        in_urls = re.findall(r"://[^\s/@]*:\$\{\s*(\w+)[^}]*\}@", config) if overrides else []
        for name, value in overrides.items():
            is_credential = name in in_urls or re.search(CREDENTIAL, name, re.IGNORECASE)
            if is_credential and isinstance(value, str | int) and len(as_text(value)) > 3:
                self._secrets.add(as_text(value))

    def __call__(self, text: str, most: int = 200) -> str:
        """Masked before it is cut, since half a secret would not be recognised."""
        if text not in self._done:
            whole = self._secrets.mask(text).encode(errors="backslashreplace").decode()
            self._done[text] = re.sub(_URL_CUT_SHORT, rf"\1{MASK}…", whole) if "…" in whole else whole
        masked = self._done[text]
        return masked if len(masked) <= most else f"{masked[:most]}…"

    def entries(self, text: str, most: int = 300) -> str:
        """For a config or a brief: also without the value of a key such as `password`."""
        masked = self(text, most)
        may_hold = any(word in masked.lower() for word in ("pass", "pwd", "secret", "token", "key", "auth", "cred"))
        return re.sub(_CREDENTIAL_ENTRY, rf"\1{MASK}", masked) if may_hold else masked  # compiling it takes 1 ms
