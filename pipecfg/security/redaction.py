"""Environment variables, and keeping the secret ones out of everything that pipecfg says."""

import json
import os
import re
from urllib.parse import quote, quote_plus

from pipecfg.errors import NotFound
from pipecfg.security.confinement import guard

MASK = "***"
_REQUIRED = object()
CREDENTIAL = r"password|passwd|pwd|secret|token|api.?key|authorization|credential"  # in the name of a key
_PASSWORDS = (
    r"""(?i)(\b[a-z][\w+]*://[^\s:/@]*:)(?!\$\{[^}]*\}@|\d+/)\S*(?=@)"""
    r"""|([?&;](?:[\w-]*(?:password|passwd|pwd|secret|token|signature|api_?key)|sig)=)(?!\$\{)[^\s&;'"]+"""
)


def without_passwords(text: str) -> str:
    """Mask the passwords and tokens in the URLs of a text.

    >>> without_passwords("read: postgresql://ann:p@ss@db/shop?sslpassword=x&a=1")
    'read: postgresql://ann:***@db/shop?sslpassword=***&a=1'
    """
    return re.sub(_PASSWORDS, lambda found: f"{found[1] or found[2]}***", text) if "://" in text else text


def getenv(name: str, default: object = _REQUIRED) -> object:
    guard().variable(name)
    if name not in os.environ and default is _REQUIRED:
        raise NotFound(f"the environment variable {name} is not set")
    return os.environ.get(name, default)


class Secrets:
    def __init__(self) -> None:
        self._spellings: set[str] = set()

    @property
    def spellings(self) -> frozenset[str]:
        return frozenset(self._spellings)

    def read(self, name: str) -> str:
        return self.add(str(getenv(name)))

    def add(self, value: str) -> str:
        for text in filter(str.strip, {value, value.strip(), *value.splitlines()}):
            escaped = repr(text)[1:-1], repr(os.fsencode(text))[2:-1], json.dumps(text)[1:-1]
            self._spellings |= {text, *escaped, quote(text), quote(text, safe=""), quote_plus(text)}
        return value

    def mask(self, text: str) -> str:
        text = without_passwords(text)
        if not self._spellings:
            return text
        cut_short = (f"{each[:length]}…" for each in self._spellings for length in range(4, min(len(each), 200)))
        spellings = [*self._spellings, *(cut_short if "…" in text else ())]
        return re.sub("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))), MASK, text)

    def scrubbed(self, error: BaseException) -> BaseException:
        """Return the exception without secrets, since Python prints it with the error that it causes."""
        if not self._shows_in(error):
            return error
        error.args = tuple(self.mask(each) if isinstance(each, str) else each for each in error.args)
        if self._shows_in(error):  # it builds its message itself, or a cause holds the secret
            stand_in = Exception(self.mask(f"{type(error).__name__}: {error}"))
            return stand_in.with_traceback(error.__traceback__)
        return error

    def _shows_in(self, error: BaseException) -> bool:
        from traceback import format_exception

        text = "".join(format_exception(error, limit=0))
        return self.mask(text) != text
