PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
export PATH := $(CURDIR)/.cache/tools/bin:$(PATH)
# Later interpreters, of which the tests start hundreds, must share the bytecode that the first one writes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo install test test-all lint wheel-check bench faults

demo: install  ## The whole pipeline on a local Kafka.
	$(BIN)/moodwire demo

install: $(VENV)/.compiled

$(VENV)/.compiled: $(VENV)/.all
	@$(BIN)/python deploy/precompile.py
	@touch $@

# Most tests wait for a broker or a worker, so there are more processes than cores.
PYTEST := $(BIN)/pytest --numprocesses 4 --dist loadgroup
QUICK := $(filter-out tests/system/ tests/support/ tests/__pycache__/,$(sort $(wildcard tests/*/))) schemas moodwire trainer worker cli

test: $(VENV)/.test  ## Unit and integration tests, and doctests, except those that are slow or need transformers.
	$(PYTEST) -m "not slow and not needs_transformers" $(QUICK)

test-all: $(VENV)/.dev  ## Every test, with the system tier: faults, secured clusters, the stack, huge inputs, the docs.
	tests/install-tools
	$(PYTEST) tests/system $(QUICK)

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

wheel-check: $(VENV)/.all  ## Runs the demo from a built wheel, outside the checkout.
	set -e; scratch=$$(mktemp -d); trap 'rm -rf "$$scratch"' EXIT; \
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir "$$scratch" .; \
	$(PYTHON) -m venv "$$scratch/venv"; \
	"$$scratch/venv/bin/pip" install --quiet -c constraints.txt "$$(ls "$$scratch"/*.whl)[all]"; \
	cd "$$scratch" && venv/bin/moodwire demo

bench: $(VENV)/.bench  ## Needs MOODWIRE_DATA, and a C++ compiler for fastText.
	$(BIN)/python -m benchmarks.throughput $(ROWS)

faults: $(VENV)/.dev  ## The long fault run.
	$(BIN)/python -m tests.system.faults.run

# Each stamp file records one installation. Few of the installed modules are ever imported, so pip compiles no bytecode.
$(VENV)/.all: PIP_ARGUMENTS = -e '.[all]'
$(VENV)/.test: PIP_ARGUMENTS = -e '.[all]' --group test
$(VENV)/.dev: PIP_ARGUMENTS = -e '.[all,teach]' --group dev
$(VENV)/.bench: PIP_ARGUMENTS = -e '.[all,teach]' --group bench
$(VENV)/.all $(VENV)/.test $(VENV)/.dev $(VENV)/.bench: pyproject.toml constraints.txt
	@test -x $(BIN)/pip || command -v $(PYTHON) >/dev/null || { echo "error: $(PYTHON) is needed: make PYTHON=..."; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile -c constraints.txt $(PIP_ARGUMENTS)
	@touch $@
