"""Decides what is a credential, and keeps credentials and secrets out of all that pipecfg shows or stores."""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from urllib.parse import quote, quote_plus, unquote_plus

from pipecfg.errors import NotFound
from pipecfg.security.confinement import guard

MASK = "***"
SECRETS = " secrets"  # their key in a template's scope, which no template can spell
MIN_DERIVED = 4  # characters; a shorter value would be found everywhere
FRAGMENT_LENGTH = 8  # this many characters in a row give a secret away
_QUOTED = r"""(?<!\w)(['"])(.+?)\1(?!\w)"""
_REQUIRED = object()

# The one rule for what is a credential: a name that holds one of these words, in any letter case.
_PASSWORD = "password|passwd|pwd"
_CREDENTIAL = f"{_PASSWORD}|secret|token|(?:api|access|account).?key|authorization|credential|connection.?string"
# Words that mean a credential only among the options of a URL, a connection string or a store.
_OPTION = rf"{_CREDENTIAL}|signature|\bsig\b|(?:pass|passcode|passphrase|key)(?![a-z])"

_ENTRY = rf"""(?i)((?:{_CREDENTIAL})[\w-]*["']?: +)(?![^,}}\n]*\$\{{|[\[{{])("[^"\n]*"|'[^'\n]*'|[^,}}\n]+)"""
_USER_PASSWORD = r"(?i)(\b[a-z][\w+]*://[^\s:/@]*:)(?!\$\{[^}]*\}@|\d+/)\S*(?=@)"
_TOKEN_AS_USER = r"(?i)(\bhttps?://)(?!\$\{)[^\s:/?#@]+(?=:?@)"  # a user without a password can only be a token
_PERCENT_ENCODED = r"""[^\s&?='"]+"""
_UP_TO_NEXT_OPTION = r"[^\s;]{1,2000};|[^;\n=]{1,200}; *\w[\w ]*="
_ENCLOSED_VALUE = r"""\{(?:[^}\n]|\}\})*\}?|'(?:\\.|[^'\\\n])*'|"[^"\n]*\""""


def is_credential(name: object, *, is_option: bool = False) -> bool:
    """Return whether a value with this name must not be shown or stored. The name never keeps it out of an identity.

    >>> is_credential("API_KEY"), is_credential("key"), is_credential("key", is_option=True)
    (True, False, True)
    """
    return bool(re.search(_OPTION if is_option else _CREDENTIAL, str(name).lower()))


def without_passwords(text: str) -> str:
    """Mask the credentials in a text's URLs and connection strings, and among the options of a `storage`.

    >>> without_passwords("read: postgresql://ann:p@ss@db/shop?sslpassword=x&a=1")
    'read: postgresql://ann:***@db/shop?sslpassword=***&a=1'
    >>> without_passwords("Server=db;PWD={a;b};UID=ann"), without_passwords("host=db password='a b' user=ann")
    ('Server=db;PWD=***;UID=ann', 'host=db password=*** user=ann')
    >>> without_passwords("https://ghp_a1@example.org/a@b"), without_passwords("https://example.org?to=a@b")
    ('https://***@example.org/a@b', 'https://example.org?to=a@b')
    >>> without_passwords("read: {storage: {secret: a, anon: false}}")
    'read: {storage: {secret: ***, anon: false}}'
    """
    before, storage, options = text.partition("storage:")
    return _masked(before + storage + without_credential_entries(options), only_url_passwords=False)


def without_url_passwords(text: str) -> str:
    """Mask only the passwords of URLs, which may be renewed without making it another place.

    >>> without_url_passwords("mssql://ann:a@db?token=BTC&odbc_connect=SERVER%3Da%3BPWD%3Db")
    'mssql://ann:***@db?token=BTC&odbc_connect=SERVER%3Da%3BPWD%3D***'
    """
    return _masked(text, only_url_passwords=True)


def without_credential_entries(text: str) -> str:
    """Mask the value of each `name: value` whose name is that of a credential."""
    return re.sub(_ENTRY, rf"\1{MASK}", text) if ": " in text and is_credential(text) else text


def masked_settings(text: str, mask: Callable[[str], str]) -> set[str]:
    """Return the names of the settings that a config's text puts where the mask hides them.

    >>> masked_settings("url: mysql://${user}:${word}@db", without_passwords)
    {'word'}
    """
    marked = re.sub(r"\$\{\s*(\w+)[^}]*\}", r"value_of_\1_here", text)
    in_text, still_shown = (Counter(re.findall(r"value_of_(\w+?)_here", form)) for form in (marked, mask(marked)))
    return set(in_text - still_shown)


def credentials_in(text: str) -> list[str]:
    """Return the values that `without_passwords` hides in a connection string, without their quotes or braces."""
    values = _option_values(text, only_url_passwords=False, is_whole=True)
    return [text[start:end].strip("{}'\"") for start, end in values]


def _masked(text: str, *, only_url_passwords: bool, times_decoded: int = 0) -> str:
    def decoded_and_masked(found: re.Match[str]) -> str:
        if "%" not in found[0]:
            return found[0]
        plain = unquote_plus(found[0])
        masked = _masked(plain, only_url_passwords=only_url_passwords, times_decoded=times_decoded + 1)
        return found[0] if masked == plain else quote(masked, safe="*", errors="replace")

    if "://" in text:
        text = text if only_url_passwords else re.sub(_TOKEN_AS_USER, rf"\1{MASK}", text)
        text = re.sub(_USER_PASSWORD, rf"\1{MASK}", text)
    values = _option_values(text, only_url_passwords=only_url_passwords, is_whole=bool(times_decoded))
    for start, end in reversed(list(values)):
        text = text[:start] + MASK + text[end:]
    return re.sub(_PERCENT_ENCODED, decoded_and_masked, text) if "%" in text and times_decoded < 2 else text


def _option_values(text: str, *, only_url_passwords: bool, is_whole: bool) -> Iterator[tuple[int, int]]:
    """Yield the start and the end of each credential that is written as `name=value`.

    `is_whole` says that the text is one connection string. In any other text, a quote may end the string.
    """
    end = 0
    for found in re.finditer(r"(; *|[?&#]|(?<![\w.-]))([\w.-]+(?:\[\w+\])*)( *= *)", text) if "=" in text else ():
        lead, name, start = found[1].strip(), found[2].lower(), found.end()
        is_password = bool(re.search(_PASSWORD, name))
        if start < end or not (is_password if only_url_passwords else is_credential(name, is_option=bool(lead))):
            continue
        if lead in ("?", "&", "#") or text.startswith(f"{MASK} ", start):  # a URL, which a sentence may go on after
            bare = r"""[^\s&;'"]+"""
        elif is_whole:
            bare = "[^;]+"
        elif only_url_passwords and not (lead or text.endswith("=", 0, found.start())):  # as after `odbc_connect=`
            continue
        elif re.compile(_UP_TO_NEXT_OPTION).match(text, start):
            bare = "[^;]+"
        elif lead:
            bare = r"""(?:[^;\n'"]|['"](?=[^\s,]{0,20}\w))+"""
        elif is_password and found[3] == "=" and "." not in name:
            bare = r"""(?:[^\s'"]|['"](?=\w))+"""
        else:
            continue  # such as `--set token=BTC` or `where password = other`
        if value := re.compile(rf"""(?!['"{{]?\$\{{)(?:{_ENCLOSED_VALUE}|{bare})""").match(text, start):
            yield start, (end := value.end())


def getenv(name: str, default: object = _REQUIRED) -> object:
    guard().variable(name)
    if name not in os.environ and default is _REQUIRED:
        raise NotFound(f"the environment variable {name} is not set")
    return os.environ.get(name, default)


class Secrets:
    """A run's secrets, and what was made from them.

    Templates report what they derive, and SQL that it was given one. A function cannot be followed, so what it makes
    is recognised by its fragments.
    """

    def __init__(self) -> None:
        self.in_sql = False  # if so, any value in a table may be made from a secret
        self._spellings: set[str] = set()
        self._fragments: dict[int, set[str]] = {}  # in lower case, by length
        self._added: set[str] = set()

    @property
    def spellings(self) -> frozenset[str]:
        """The whole secrets, also as they are escaped."""
        return frozenset(self._spellings)

    @property
    def fragments(self) -> list[str]:
        """The texts, in lower case, that give a secret away."""
        return [fragment for same_length in list(self._fragments.values()) for fragment in list(same_length)]

    def read(self, name: str) -> str:
        return self.add(str(getenv(name)))

    def add(self, value: str) -> str:
        if value in self._added:
            return value
        for text in filter(str.strip, {value, value.strip(), *value.splitlines()}):
            escaped = repr(text)[1:-1], repr(os.fsencode(text))[2:-1], json.dumps(text)[1:-1]
            self._spellings |= {text, *escaped, quote(text), quote(text, safe=""), quote_plus(text)}
        for text in (*_fields(value), *_encoded(value)):
            self._add_fragments(text, FRAGMENT_LENGTH)
        self._added.add(value)
        return value

    def _add_fragments(self, text: str, length: int) -> None:
        if (length := min(len(text), length)) >= MIN_DERIVED:
            fragments = (text[start : start + length].lower() for start in range(len(text) - length + 1))
            self._fragments.setdefault(length, set()).update(fragments)

    def derive(self, result: object, operands: Iterable[object]) -> None:
        """Make an operation's result secret if one of its operands is."""
        if self._spellings and any(map(self._holds_one, texts := set(_texts(list(operands))))):
            results = list(_texts(result))
            if any(len(text) < MIN_DERIVED for text in results):  # a list of its letters gives it away too
                results.append(", ".join(results))
            for text in results:
                if len(text) >= MIN_DERIVED and text not in texts and not self._holds_one(text):
                    self.add(text)

    def note_sql(self, values: Iterable[object]) -> None:
        """Note which of the values that go into SQL are secret. Their shorter fragments then count too."""
        for text in filter(self._holds_one, _texts(list(values))) if self._spellings else ():
            self.in_sql = True
            for field in (field for secret in list(self._added) if secret in text for field in _fields(secret)):
                self._add_fragments(field, MIN_DERIVED)
                self._add_fragments(field[::-1], MIN_DERIVED)

    def mask(self, text: str) -> str:
        if "=" in text:  # a secret with a space or a semicolon would be cut there, and its rest not be known
            for spelling in sorted(self.spellings, key=len, reverse=True):
                if len(spelling) >= FRAGMENT_LENGTH and not spelling.isalnum():
                    text = text.replace(f"={spelling}", f"={MASK}")
        return self.mask_parts(without_passwords(text))

    def mask_parts(self, text: str, *, is_data: bool = False) -> str:
        """Mask the secrets and their fragments. In data, a short one within a longer word is chance."""
        if not self._spellings:
            return text
        spellings = list(self._spellings)
        if "…" in text:
            spellings += [
                f"{spelling[:length]}…" for spelling in spellings for length in range(4, min(len(spelling), 200))
            ]
        pattern = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
        spans = [found.span() for found in re.finditer(pattern, text)]
        for length, fragments in list(self._fragments.items()):
            starts = range(len(text) - length + 1)
            spans += [(start, start + length) for start in starts if text[start : start + length].lower() in fragments]
        merged: list[list[int]] = []
        for start, end in sorted(spans):
            if merged and start < merged[-1][1]:
                merged[-1][1] = max(merged[-1][1], end)
            else:
                merged.append([start, end])
        pieces, position = list[str](), 0
        for start, end in merged:
            is_within_word = text[start - 1 : start].isalnum() or text[end : end + 1].isalnum()
            is_short = end - start < FRAGMENT_LENGTH and not re.search(pattern, text[start:end])
            if not (is_data and is_short and is_within_word):
                pieces += text[position:start], MASK
                position = end
        return "".join(pieces) + text[position:]

    def mask_values(self, message: str, config: Iterable[str]) -> str:
        """Return a message about data without its values, if SQL may have made them from a secret.

        That is its first line, since rows follow it, with each quoted text masked that is not in the config.
        """
        if not self.in_sql:
            return message
        public, (first, _, rows) = "\n".join(config), message.partition("\n")
        first = re.sub(_QUOTED, lambda found: found[0] if found[2] in public else f"{found[1]}{MASK}{found[1]}", first)
        return f"{first} (values are hidden, since the run puts a secret into SQL)" if rows else first

    def _holds_one(self, text: str) -> bool:
        return any(spelling in text for spelling in list(self._spellings))

    def scrubbed(self, error: BaseException) -> BaseException:
        """Return the exception without secrets, since Python prints it with the error that it causes."""
        if not self._shows_in(error):
            return error
        error.args = tuple(self.mask(argument) if isinstance(argument, str) else argument for argument in error.args)
        if self._shows_in(error):  # it builds its message itself, or a cause holds the secret
            stand_in = Exception(self.mask(f"{type(error).__name__}: {error}"))
            return stand_in.with_traceback(error.__traceback__)
        return error

    def _shows_in(self, error: BaseException) -> bool:
        from traceback import format_exception

        text = "".join(format_exception(error, limit=0))
        return self.mask(text) != text


def _texts(value: object) -> Iterator[str]:
    """Yield the texts and numbers in a value."""
    if isinstance(value, str | int | float) and not isinstance(value, bool):
        yield str(value)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item)


def _fields(secret: str) -> list[str]:
    """Return the parts of a secret that are not common words, as JSON's keys and a URL's scheme are."""
    with suppress(ValueError, RecursionError):
        if secret.lstrip().startswith(("{", "[")):
            return list(_texts(json.loads(secret, object_hook=lambda fields: list(fields.values()))))
    return [re.sub(r"^[\w+]+://", "", secret.strip())]


def _encoded(secret: str) -> list[str]:
    """Return a secret in hex, and in base64 at each of the three places that it can take in a longer text."""
    from base64 import b64encode

    data = os.fsencode(secret)
    shifted = (b64encode(data[start:]).decode() for start in (1, 2) if len(data) >= FRAGMENT_LENGTH)
    return [data.hex(), b64encode(data).decode(), *shifted] if len(data) >= MIN_DERIVED else []
