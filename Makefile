PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-fast test-stacks test-gpu gpu-wheels lint bench bench-automation bench-diagnosis bench-history bench-planner bench-report bench-runs bench-telemetry bench-timings reference screenshots tools

demo: .venv/.installed
	@scripts/install-tools demo
	@$(BIN)/gputui demo

# Most tests wait on servers, so more workers than cores still pays.
test: .venv/.dev-installed tools
	$(BIN)/pytest -n 4 --dist worksteal $(ARGS)

test-fast: .venv/.dev-installed
	$(BIN)/pytest -n 3 --dist worksteal --fast $(ARGS)

# The timing hook under real trainers. It compares shares of time, so run nothing beside it.
test-stacks: .venv/.stacks-installed
	$(BIN)/pytest tests/stacks $(ARGS)

# PYTHON is the one that has a CUDA torch. Nothing is installed, and no network is used.
test-gpu:
	@$(PYTHON) -B -m scripts.gpu_test $(ARGS)

# gputui's dependencies, to carry to a GPU machine that has this Python and no network.
GPU_PYTHON ?= 3.12
GPU_ARCH ?= x86_64
gpu-wheels: .venv/.installed
	rm -rf .gpu-wheels
	$(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' \
	| $(BIN)/pip download --quiet --requirement /dev/stdin --dest .gpu-wheels --only-binary :all: \
	    --python-version $(GPU_PYTHON) $(foreach glibc,2014 _2_17 _2_24 _2_26 _2_27 _2_28,--platform manylinux$(glibc)_$(GPU_ARCH))
	@du -sh .gpu-wheels

lint: .venv/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: .venv/.dev-installed
	@scripts/install-tools bench
	@$(BIN)/python bench/fleet.py $(ARGS)

bench-automation: .venv/.dev-installed
	@$(BIN)/python bench/automation.py $(ARGS)

bench-diagnosis: .venv/.dev-installed
	@$(BIN)/python bench/diagnosis.py $(ARGS)

bench-history: .venv/.dev-installed
	@$(BIN)/python bench/history.py

bench-report: .venv/.dev-installed
	@$(BIN)/python bench/report.py

bench-runs: .venv/.dev-installed
	@$(BIN)/python bench/runs.py

bench-telemetry: .venv/.dev-installed
	@$(BIN)/python bench/telemetry.py

bench-timings: .venv/.dev-installed
	@$(BIN)/python bench/timings.py

bench-planner: .venv/.dev-installed
	@$(BIN)/python bench/planner.py

reference: .venv/.installed
	$(BIN)/python -m scripts.reference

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

.venv/.stacks-installed: .venv/.dev-installed
	$(BIN)/pip install --quiet --editable '.[dev,stacks]'
	@touch $@
