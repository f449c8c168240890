PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt
CORE_INSTALLED := .venv/core-installed
INSTALLED := .venv/installed

.PHONY: demo test test-slow lint docs bench bench-setup

demo: $(CORE_INSTALLED)
	$(BIN)/pipecfg run demo/pipeline.yaml
	$(BIN)/python demo/run.py

test: $(INSTALLED)
	$(BIN)/pytest -q -n auto -m "not spark and not slow"
	$(BIN)/pytest -q -m "spark and not slow"

test-slow: $(INSTALLED)
	$(BIN)/pytest -q -m slow

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/python -m pipecfg.views.reference docs/strategies.md

BENCH_DATA := .bench/sf1 .bench/sf0.1 .bench/sf0.01 .bench/ten

bench: bench-setup
	$(BIN)/python tests/benchmarks/run.py $(ARGS)

bench-setup: $(INSTALLED) .bench/peers/installed $(BENCH_DATA:=/lineitem.parquet)

.bench/peers/installed: tests/benchmarks/peers.txt constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check -c constraints.txt -r $<
	touch $@

# Renamed at the end, so that an interrupted run leaves nothing that looks complete.
$(filter .bench/sf%,$(BENCH_DATA)): .bench/sf%: | $(INSTALLED)
	rm -rf $@.partial
	$(BIN)/tpchgen-cli csv -s $* --tables customer,orders,lineitem --output-dir $@.partial
	mv $@.partial $@

.bench/ten: | .bench/sf0.01
	mkdir -p $@.partial
	head -n 11 .bench/sf0.01/lineitem.csv > $@.partial/lineitem.csv
	mv $@.partial $@

$(BENCH_DATA:=/lineitem.parquet): %/lineitem.parquet: | %
	$(BIN)/python tests/benchmarks/to_parquet.py $*/lineitem.csv $@

$(CORE_INSTALLED): setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) -e .
	touch $@

$(INSTALLED): $(CORE_INSTALLED)
	$(INSTALL) -e '.[all,dev]'
	touch $@
