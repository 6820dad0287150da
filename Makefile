PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test test-hostile lint chaos soak bench

demo: $(VENV)/embedded.stamp $(VENV)/httpx.stamp
	$(BIN)/python examples/demo.py

test: $(VENV)/dev.stamp
	$(BIN)/python -m pytest -n 3 $(ARGS)

# The same suite, on servers whose defaults are those of HOSTILE_DEFAULTS in tests/rig.py.
test-hostile: export QUEUETY_TEST_HOSTILE = 1
test-hostile: test

lint: $(VENV)/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

chaos: $(VENV)/dev.stamp
	$(BIN)/python -m tests.chaos $(ARGS)

soak: $(VENV)/dev.stamp
	$(BIN)/python -m benchmarks.soak $(ARGS)

bench: $(VENV)/dev.stamp
	$(BIN)/python -m benchmarks $(ARGS)

# pip is the last thing that venv writes, so a set-up that failed half way is run again.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra.
$(VENV)/%.stamp: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	@touch $@
