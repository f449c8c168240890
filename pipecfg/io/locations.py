"""What a step reads or writes."""

import re

# A password may hold any character, so the last @ before the path ends it. A bare ? may be a glob's.
URL = re.compile(
    r"(?P<scheme>[a-zA-Z][a-zA-Z0-9+.-]+)://(?P<user>[^/?]*@|[^/:@?]*:(?![0-9]*/)[^@]*@)?"
    r"(?P<place>.*?)(?P<query>[?#][^/]*=.*|(?<=[^/*])\?[^/.?*]{8,})?",
    re.DOTALL,
)


def is_url(text: str) -> bool:
    return bool(URL.fullmatch(text))


def is_web(text: str) -> bool:
    return text.lower().startswith(("http://", "https://"))


def public_url(text: str) -> str:
    """Return a URL without its user, password and query. Any other text is returned as it is.

    >>> public_url("https://ann:p@ss@example.org/a.csv?sig=abc"), public_url("s3://data/day-?.csv"), public_url("a?b=c")
    ('https://example.org/a.csv', 's3://data/day-?.csv', 'a?b=c')
    """
    if not (parts := URL.fullmatch(text)):
        return text
    place = re.split("[?#]", parts["place"])[0] if is_web(text) else parts["place"]
    return f"{parts['scheme']}://{place}"
