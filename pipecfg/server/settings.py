"""What the server and its workers agree on: the settings, the fixed limits, and the task that a worker is sent."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pipecfg.security.confinement import Confinement

TOKEN_VARIABLE = "PIPECFG_TOKEN"

MAX_BODY = 100_000_000  # bytes, with all uploads
MAX_JSON = 10_000_000  # bytes, with all base64
MAX_NESTING = 50
MAX_UPLOADS = 100
MAX_RESPONSE_JSON = 10_000_000  # bytes of JSON in one response
PAGE_ROWS = 1000  # rows in a run's response
MAX_PAGE_ROWS = 10_000
PREVIEW_ROWS = 100
PREVIEW_BYTES = 50_000  # of a file that is shown as text
MAX_RESULT_ROWS = 1_000_000  # of one result
MAX_RESULTS = 200  # of each pipeline
MAX_RESULT_BYTES = 1_000_000_000  # of all results together
MAX_OUTPUT_BYTES = 200_000_000  # of the copies of one run's files
MAX_ARTIFACTS = 200  # messages of one run, and as many of its files
MAX_LISTED_FILES = 5000
INSPECTION_TIMEOUT = 30  # seconds, for anything but a run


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


Inspection = Literal["check", "graph", "preview", "trace", "diff", "marks"]  # what is asked about a config's text
POSTED, CALLED = "(posted)", "(call)"  # in history, in place of a file's name
# The files in the folder of a result.
METADATA_FILE, TABLE_FILE, VALUE_FILE, CONTENT_FILE = "about.json", "table.parquet", "value.json", "file"
ARTIFACTS_FILE, OVERRIDES_FILE = "artifacts.json", "overrides.json"


def bad_rows_file(number: int) -> str:
    return f"bad-rows-{number}.parquet"


def output_folder(number: int) -> str:
    return f"output-{number}"


@dataclass(frozen=True)
class Task:
    action: Literal["run", "parts", "sample", "outline", "strategies"] | Inspection
    file: str
    confinement: Confinement
    text: str | None = None  # in place of what the file holds
    trusted: bool = False  # whether that text is the operator's own
    strategy: str | None = None  # to call, in place of a config
    module: str | None = None  # that has this strategy, if it is not a standard one
    arguments: Mapping[str, object] = field(default_factory=dict)
    environment: Mapping[str, object] = field(default_factory=dict)
    input: object = None
    input_files: Mapping[str, str | None] = field(default_factory=dict)  # uploads that are the input, with their types
    as_table: bool = False  # whether the strategy gets that input, rows or a file, as a table
    from_http: bool = True  # whether `input` and `environment` came from a client
    line: int = 0  # to preview
    step: int | None = None  # to preview, by its number among all steps, in place of a line
    where: str | None = None  # the rows that a trace follows
    key: Sequence[str] = ()  # by which a diff pairs rows
    id: int = 0  # in history
    result: Path | None = None  # the folder to keep it in
    events: Path | None = None  # the file to add a line to for each event, in case the reply is lost
