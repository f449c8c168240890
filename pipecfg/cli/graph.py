"""`pipecfg graph` and `pipecfg lineage`."""

from pathlib import Path

import click

from pipecfg.cli.options import environment_options, environment_overrides
from pipecfg.cli.progress import log_to_stderr
from pipecfg.context import PipelineContext
from pipecfg.errors import UsageError
from pipecfg.views.graph.builder import build_graph
from pipecfg.views.graph.dot import draw, to_dot
from pipecfg.views.graph.mermaid import to_mermaid

_SUFFIXES = {".svg": "svg", ".png": "png", ".dot": "dot", ".mmd": "mermaid"}
_WRITERS = {"dot": to_dot, "mermaid": to_mermaid}


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="A .svg, .png, .dot or .mmd file."
)
@click.option("--format", type=click.Choice(["svg", "mermaid", "dot"]), help="By default the output's, or mermaid.")
@environment_options
def graph(
    file: Path, output: Path | None, format: str | None, settings: tuple[str, ...], env_file: Path | None
) -> None:
    """Draw a pipeline's inputs, jobs, steps and outputs. Its files and secrets need not be there."""
    by_suffix = _SUFFIXES.get(output.suffix.lower()) if output else None
    if output and not (format or by_suffix):
        raise click.UsageError(f"end '{output}' in one of {', '.join(_SUFFIXES)}, or give --format")
    if format and by_suffix and format != by_suffix:
        raise click.UsageError(f"'{output}' is no name for {format}; leave --format out, or change the suffix")
    format = format or by_suffix or "mermaid"
    with PipelineContext(file, environment=environment_overrides(settings, env_file)) as pc, log_to_stderr(pc):
        model = build_graph(pc.outline(), pc.secrets.mask)
    content = _WRITERS[format](model).encode() if format in _WRITERS else draw(model, format)
    if output is None:
        click.echo(content, nl=False)
        return
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_bytes(content)
    except OSError as error:
        raise click.ClickException(f"cannot write {output}: {error.strerror}") from None
    click.echo(f"wrote {output}", err=True)


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.argument("column", metavar="JOB.COLUMN")
@environment_options
def lineage(file: Path, column: str, settings: tuple[str, ...], env_file: Path | None) -> None:
    """Show the source columns and the steps behind a column."""
    from pipecfg.views.lineage import report

    with PipelineContext(file, environment=environment_overrides(settings, env_file)) as pc, log_to_stderr(pc):
        pipeline = pc.outline()
    try:
        click.echo(report.render_lineage(pipeline, column, pc.secrets.mask))
    except UsageError as error:
        raise click.UsageError(pc.secrets.mask(str(error))) from None
