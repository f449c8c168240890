"""The same pipeline, run from Python."""

from pathlib import Path

from pipecfg import PipelineContext

with PipelineContext(Path(__file__).parent / "pipeline.yaml") as pc:
    pc.execute()

report = pc.store["report"]  # a pandas DataFrame
print(f"{(report['rebate'] > 0).sum()} of {len(report)} cafes earn a rebate, {report['rebate'].sum():.2f} in all.")
