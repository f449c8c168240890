"""A session in a real Jupyter kernel: run, edit, run again, fail and debug."""

import re

import nbformat
import pytest
from nbclient import NotebookClient

STEPS = """%%writefile steps.py
def with_tax(t):
    rate = {rate}
    return t.assign(gross=t["{column}"] * rate)
"""
CELLS = {
    "write": STEPS.format(rate=1.25, column="net"),
    "context": '''from pipecfg import PipelineContext

pc = PipelineContext("""
strategies: [steps.py]
pipeline:
  - sales:
      - read: sales.csv
      - with_tax
  - totals:
      - use: context:sales
      - aggregate: {by: city, gross: sum(gross)}
      - plot: totals.png
""")
pc.execute()''',
    "graph": "pc",
    "edit": STEPS.format(rate=1.75, column="net"),
    "again": 'pc.execute(jobs="sales")["sales"].gross.sum().item()',
    "break": STEPS.format(rate=1.75, column="nett"),
    "fail": "pc.execute()",
    "debug": """import builtins
from unittest.mock import patch

with patch.object(builtins, "input", side_effect=["p rate * 100", "q"]):
    %debug""",
    "cell": """def with_tax(t):
    return t.assign(gross=t.net / t.tax)

pc.register(with_tax)
pc.execute()""",
}


@pytest.mark.slow
def test_a_session(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "jupyter"))
    (tmp_path / "sales.csv").write_text("city,net\nOslo,100\nRome,\nRome,60\n")
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, CELLS.values())))
    client = NotebookClient(notebook, allow_errors=True, timeout=120, resources={"metadata": {"path": tmp_path}})
    with client.setup_kernel():
        for place, cell in enumerate(notebook.cells):
            client.execute_cell(cell, place)
    nbformat.write(notebook, tmp_path / "session.ipynb")
    outputs = {name: cell.outputs for name, cell in zip(CELLS, notebook.cells, strict=True)}

    chart, store = outputs["context"]
    assert "image/png" in chart.data and "<td>Oslo</td><td>125" in store.data["text/html"]
    assert "<svg" in outputs["graph"][0].data["text/html"]
    assert outputs["again"][0].data["text/plain"] == "280.0"
    for name, line in [("fail", 'gross=t["nett"]'), ("cell", "t.net / t.tax")]:
        text = re.sub(r"\x1b\[[\d;]*m", "", "\n".join(outputs[name][0].traceback))
        assert line in text and "step 'with_tax'" in text
        assert len(text.splitlines()) < 35 and "site-packages" not in text and "context.py" not in text
    assert "175.0" in "".join(each.text for each in outputs["debug"])
