"""What the operator chooses, and the limits that nobody does."""

from dataclasses import dataclass, field

TOKEN_VARIABLE = "PIPECFG_TOKEN"

MAX_BODY = 100_000_000  # bytes, with all uploads
MAX_JSON = 10_000_000  # bytes, with all base64
MAX_NESTING = 50
MAX_UPLOADS = 100
MAX_VALUE = 10_000_000  # bytes of JSON in one answer
PAGE = 1000  # rows in a run's answer
MAX_PAGE = 10_000
PREVIEW_ROWS = 100
KEPT_ROWS = 1_000_000  # of one result
KEPT_RESULTS = 200
KEPT_BYTES = 1_000_000_000  # of all results together
INSPECTION_SECONDS = 30  # for a check, a graph or a preview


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
