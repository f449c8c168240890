"""Writes left.yaml with a last step that no earlier run has had, and that keeps every row."""

import time
from pathlib import Path

Path("edited.yaml").write_text(f"{Path('left.yaml').read_text()}      - filter: lines < {time.time_ns()}\n")
