PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench bench-diagnosis bench-history bench-planner bench-runs bench-telemetry bench-timings reference screenshots tools

demo: .venv/.installed
	@scripts/install-tools demo
	@$(BIN)/gputui demo

# Most tests wait on servers, so more workers than cores still pays.
test: .venv/.dev-installed tools
	$(BIN)/pytest -n 4 --dist worksteal $(ARGS)

lint: .venv/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: .venv/.dev-installed
	@scripts/install-tools bench
	@$(BIN)/python bench/fleet.py $(ARGS)

bench-diagnosis: .venv/.dev-installed
	@$(BIN)/python bench/diagnosis.py $(ARGS)

bench-history: .venv/.dev-installed
	@$(BIN)/python bench/history.py

bench-runs: .venv/.dev-installed
	@$(BIN)/python bench/runs.py

bench-telemetry: .venv/.dev-installed
	@$(BIN)/python bench/telemetry.py

bench-timings: .venv/.dev-installed
	@$(BIN)/python bench/timings.py

bench-planner: .venv/.dev-installed
	@$(BIN)/python bench/planner.py

reference: .venv/.installed
	$(BIN)/python scripts/reference.py > docs/reference.md

screenshots: .venv/.dev-installed
	$(BIN)/python scripts/screenshots.py

tools:
	scripts/install-tools test

.venv/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "gputui needs Python 3.11 or later: make PYTHON=python3.11")'
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || scripts/install-tools venv
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/.dev-installed: .venv/.installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@
