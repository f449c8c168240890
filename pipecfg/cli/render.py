"""Format results for the terminal."""

import io
import sys
from collections.abc import Iterable
from typing import Any

from pipecfg.bind.pipeline import BoundJob
from pipecfg.bind.scope import Unknown
from pipecfg.bind.values import as_table, is_tabular
from pipecfg.errors import PipelineError
from pipecfg.protocols import Table
from pipecfg.run.to_json import to_json

PREVIEW_ROWS = 20


def preview(result: object) -> str:
    """Return a table's first rows, or any other result as text."""
    if isinstance(result, Table) or (is_tabular(result) and len(result)):  # type: ignore[arg-type]
        try:
            return as_table(result).preview(PREVIEW_ROWS)
        except PipelineError:
            if isinstance(result, Table):
                raise
    return result if isinstance(result, str) else to_json(result)


def print_result(result: object, format: str) -> None:
    """Write the whole result to standard output, as JSON or CSV."""
    if format == "json":
        sys.stdout.buffer.write(f"{to_json(result)}\n".encode())
    elif is_tabular(result) or isinstance(result, dict):
        from pipecfg.io.formats.csv.writer import sink
        from pipecfg.io.write_options import WriteOptions

        buffer = io.BytesIO()  # click ends quietly on a closed pipe, if it is Python that meets it
        rows = as_table([result] if isinstance(result, dict) else result).to("polars")
        sink(rows.lazy(), buffer, WriteOptions()).collect()
        sys.stdout.buffer.write(buffer.getbuffer())
    else:
        raise PipelineError("the result is not a table, so it cannot be printed as CSV; use --format json")


def format_columns(jobs: Iterable[BoundJob]) -> str:
    return "\n".join(f"{each.name}\n{_format_job_columns(each.output)}" for each in jobs)


def _format_job_columns(output: Any) -> str:
    if isinstance(output, Unknown) or (isinstance(output, Table) and output.open):
        return "  (known once it runs)"
    if not isinstance(output, Table):
        return "  (not a table)" if not is_tabular(output) else _format_job_columns(as_table(output))
    types = output.type_names()
    width = max(map(len, types), default=0)
    return (
        "\n".join(
            f"  {name:{width}}  {kind if output.types_known else '(type known once it runs)'}"
            for name, kind in types.items()
        )
        or "  (no columns)"
    )
