"""The same pipeline, run from Python."""

from pathlib import Path

from pipecfg import PipelineContext

with PipelineContext(Path(__file__).parent / "pipeline.yaml") as pc:
    pc.execute()

summary = pc.store["summary"]  # a pandas DataFrame
print(f"{(summary['rebate'] > 0).sum()} of {len(summary)} cafes earn a rebate, {summary['rebate'].sum():.2f} in all.")
