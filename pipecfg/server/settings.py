"""The server's settings, and its fixed limits."""

from dataclasses import dataclass, field

TOKEN_VARIABLE = "PIPECFG_TOKEN"

MAX_BODY = 100_000_000  # bytes, with all uploads
MAX_JSON = 10_000_000  # bytes, with all base64
MAX_NESTING = 50
MAX_UPLOADS = 100
MAX_RESPONSE_JSON = 10_000_000  # bytes of JSON in one response
PAGE_ROWS = 1000  # rows in a run's response
MAX_PAGE_ROWS = 10_000
PREVIEW_ROWS = 100
MAX_RESULT_ROWS = 1_000_000  # of one result
MAX_RESULTS = 200
MAX_RESULT_BYTES = 1_000_000_000  # of all results together
MAX_OUTPUT_BYTES = 200_000_000  # of the copies of one run's files
MAX_ARTIFACTS = 200  # messages of one run, and as many of its files
MAX_LISTED_FILES = 5000
INSPECTION_TIMEOUT = 30  # seconds, for a check, a graph or a preview


@dataclass(frozen=True)
class Settings:
    token: str = field(repr=False)
    host: str = "127.0.0.1"
    port: int = 8080
    workers: int = 2
    inspectors: int = 2  # workers for checks, graphs and previews
    queue: int = 100
    timeout: float = 3600
    grace: float = 5  # seconds that a stopped run has for its `finally`
    memory: int = 2_000_000_000  # of each worker
    hosts: tuple[str, ...] = ()  # names by which the server may be addressed
    variables: frozenset[str] = frozenset()
    urls: tuple[str, ...] = ()
    databases: tuple[str, ...] = ()
    code: bool = True
