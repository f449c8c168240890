"""Opens a Delta Lake table, on a disk or in a store."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any
from urllib.parse import unquote

import polars as pl

from pipecfg.errors import DataError, PipelineError, UsageError
from pipecfg.io.formats.registry import DELTA
from pipecfg.io.locations import Location, is_web
from pipecfg.io.urls import RemotePath
from pipecfg.security.confinement import guard

# What deltalake calls the options that s3fs has too. Any other option is passed on as it is.
_S3_OPTIONS = {
    "key": "aws_access_key_id",
    "secret": "aws_secret_access_key",
    "token": "aws_session_token",
    "endpoint_url": "aws_endpoint_url",
    "region_name": "aws_region",
    "anon": "aws_skip_signature",
}


class Place:
    """Where a table is, or is to be."""

    def __init__(self, location: Location, storage: Mapping[str, Any] | None) -> None:
        self.label, self.location = str(location), location
        if find_spec("deltalake") is None:
            raise UsageError(f"{self.label} is a Delta Lake table, which needs: pip install 'pipecfg[delta]'")
        if is_web(location.text):
            raise UsageError(f"{self.label}: a Delta Lake table is on a disk or in an object store, not at a web URL")
        self.remote = None if location.is_local else RemotePath(location.text, storage)
        self.uri = location.text.rstrip("/") if self.remote else location.identity
        self.storage = _store_options(self.uri, storage or {}) if self.remote else None

    def open(self, version: int | None = None) -> Any:
        """Return the `DeltaTable`, or None if there is none."""
        from deltalake import DeltaTable
        from deltalake.exceptions import TableNotFoundError

        if not self.remote:
            if not os.path.isdir(os.path.join(self.uri, DELTA.marker)):
                return None
            guard().read(self.location.local_text, self.location.folder)
        try:
            table = DeltaTable(self.uri, storage_options=self.storage)
        except TableNotFoundError:
            return None
        if version is not None:
            if not 0 <= version <= table.version():
                raise UsageError(f"{self.label} has no version {version}; its latest is {table.version()}", "version")
            table.load_as_version(version)
        if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
            raise DataError(f"{self.label} uses Delta's column mapping, which is not supported")
        if guard().confines:  # a log may name any file
            for path in map(unquote, pl.DataFrame(table.get_add_actions())["path"]):
                if re.match(r"[/\\]|[\w+.-]+:", path) or ".." in re.split(r"[/\\]", unquote(path)):
                    raise DataError(f"{self.label} has files outside its folder, which a confined run cannot use")
        return table

    def mark_as_table(self) -> None:
        """Make a new table's log folder, or the files of a killed write would be read as plain Parquet."""
        if not self.remote:
            os.makedirs(os.path.join(self.uri, DELTA.marker), exist_ok=True)

    def scan(self, table: Any) -> pl.LazyFrame:
        return pl.scan_delta(table, **scan_options(self.uri, self.remote.storage) if self.remote else {})

    @contextmanager
    def explaining(self, verb: str) -> Iterator[None]:
        try:
            yield
        except PipelineError:
            raise
        except Exception as error:  # the library has many kinds, which may show a store's URL
            text = self.remote.error_message(error) if self.remote else str(error)
            text = " ".join(re.sub(r"\x1b\[[\d;]*m|↳", "", text).split())
            if text == "Failed to commit transaction: 0":  # which is the number of retries that it was allowed
                text = "another writer has changed it meanwhile; run the pipeline again"
            raise DataError(f"cannot {verb} {self.label}: {text}") from None


def scan_options(uri: str, storage: Mapping[str, Any]) -> dict[str, Any]:
    """Return Polars' arguments for a store. If `storage` says who is asking, no credentials are looked for."""
    options = _store_options(uri, storage)
    is_keyed = "aws_access_key_id" in options or "aws_skip_signature" in options
    return {"storage_options": options, "credential_provider": None if is_keyed else "auto"}


def _store_options(uri: str, storage: Mapping[str, Any]) -> dict[str, str]:
    flat = {**storage.get("client_kwargs", {}), **storage}
    names = _S3_OPTIONS if uri.lower().startswith("s3") else {}
    options = {
        names.get(name, name.lower()): str(value).lower() if isinstance(value, bool) else str(value)
        for name, value in flat.items()
        if not isinstance(value, Mapping | None)
    }
    endpoint = options.get("aws_endpoint_url") or os.getenv("AWS_ENDPOINT_URL_S3") or os.getenv("AWS_ENDPOINT_URL")
    if names and endpoint:
        options = {"aws_endpoint_url": endpoint, "aws_allow_http": str(endpoint.startswith("http:")).lower()} | options
    return options
