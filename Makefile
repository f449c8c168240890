PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt
CORE_INSTALLED := .venv/core-installed
INSTALLED := .venv/installed

SCANNER := $(wildcard pipecfg/scanner/*.[ch]) setup.py

.PHONY: demo test test-slow test-scanner test-sparks fuzz lint docs bench bench-setup

demo: $(CORE_INSTALLED)
	$(BIN)/pipecfg run demo/pipeline.yaml
	$(BIN)/python demo/run.py
	$(BIN)/python demo/daily/run.py

test: $(INSTALLED)
	$(BIN)/pytest -q -n auto -m "not spark and not slow"
	$(BIN)/pytest -q -m "spark and not slow" --ignore tests/engines/spark

test-slow: $(INSTALLED)
	$(BIN)/pytest -q -n auto -m "slow and not spark"
	$(BIN)/pytest -q -m "slow and spark"

# The scanner's tests under AddressSanitizer and UBSan, on a copy; then the reading tests without the scanner.
test-scanner: $(INSTALLED)
	.ci/sanitize $(BIN)/python
	PIPECFG_NO_SCANNER=1 $(BIN)/pytest -q -n auto -m "not spark and not slow" tests/formats

OLDEST_SPARK := $(CURDIR)/.venv/pyspark-3.5.0

# The Spark engine's own tests: in a JVM of ours, through Spark Connect, and on the oldest PySpark that is supported.
test-sparks: $(INSTALLED) $(OLDEST_SPARK)
	$(BIN)/pytest -q tests/engines/spark -m "spark and not slow"
	$(BIN)/pytest -q tests/engines/spark -m "spark and not slow" --connect
	PYTHONPATH=$(OLDEST_SPARK) SPARK_HOME=$(OLDEST_SPARK)/pyspark $(BIN)/pytest -q tests/engines/spark -m "spark and not slow"

$(OLDEST_SPARK): | $(INSTALLED)
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --target $@ $(subst -,==,$(@F))

FUZZ_SECONDS ?= 600

fuzz: $(INSTALLED)
	FUZZ_SECONDS=$(FUZZ_SECONDS) $(BIN)/pytest -q -s tests/scanner -k fuzzing

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/python -m pipecfg.views.reference docs/reference/strategies.md

BENCH_DATA := .bench/sf1 .bench/sf0.1 .bench/sf0.01 .bench/ten

bench: bench-setup
	$(BIN)/python tests/benchmarks/run.py $(ARGS)

bench-setup: $(INSTALLED) .bench/peers/installed $(BENCH_DATA:=/variants)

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

$(BENCH_DATA:=/variants): %/variants: tests/benchmarks/variants.py | %
	$(BIN)/python tests/benchmarks/variants.py $*

# Installing builds the scanner in place. A build that fails must not leave the old one behind.
$(CORE_INSTALLED): setup.cfg constraints.txt $(SCANNER)
	rm -f pipecfg/scanner/*.so
	$(PYTHON) -m venv .venv
	$(INSTALL) -e .
	touch $@

$(INSTALLED): $(CORE_INSTALLED)
	$(INSTALL) -e '.[all,dev]'
	touch $@
