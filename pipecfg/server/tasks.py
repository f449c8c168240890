"""The task that the server sends to a worker."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pipecfg.security.confinement import Confinement

POSTED, CALLED = "(posted)", "(call)"  # in history, in place of a file's name
# The files in the folder of a result.
METADATA_FILE, TABLE_FILE, VALUE_FILE, CONTENT_FILE = "about.json", "table.parquet", "value.json", "file"
ARTIFACTS_FILE = "artifacts.json"


def bad_rows_file(number: int) -> str:
    return f"bad-rows-{number}.parquet"


def output_folder(number: int) -> str:
    return f"output-{number}"


@dataclass(frozen=True)
class Task:
    action: Literal["run", "check", "graph", "preview", "sample", "outline", "strategies"]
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
    id: int = 0  # in history
    result: Path | None = None  # the folder to keep it in
    events: Path | None = None  # the file to add a line to for each event, in case the reply is lost
