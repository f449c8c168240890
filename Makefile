PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: demo test lint docs bench

demo: $(INSTALLED)
	$(BIN)/pipecfg run demo/pipeline.yaml
	$(BIN)/python demo/run.py

test: $(INSTALLED)
	$(BIN)/pytest -q -n auto

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/python -m pipecfg.views.reference docs/strategies.md

bench: $(INSTALLED) .bench/sf1
	$(BIN)/python tests/benchmarks/run.py .bench/sf1

# Renamed at the end, so that an interrupted run leaves nothing that looks complete.
.bench/sf1: | $(INSTALLED)
	rm -rf $@.partial
	$(BIN)/tpchgen-cli csv -s 1 --tables customer,orders,lineitem --output-dir $@.partial
	mv $@.partial $@

$(INSTALLED): setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[all,dev]'
	touch $@
