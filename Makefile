PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := bin/python -m pip install --quiet --disable-pip-version-check
INSTALL := $(VENV)/$(PIP)
FREE_THREADED ?= python3.14t
TORCH ?= torch==2.13.0
# One more than the cores, up to eight, since many tests wait for other processes.
WORKERS ?= $(shell $(PYTHON) -c 'import os; print(min(os.cpu_count() + 1, 8))')
HAS_GPU := $(shell nvidia-smi -L 2>/dev/null | grep -m1 '^GPU')
THREADED_TESTS := tests/core/driver/test_threads.py tests/core/driver/test_forking.py tests/native tests/cpu/runtime \
	tests/cuda/runtime

# Tests start many interpreters, each of which would otherwise compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: quickstart test oldest free-threaded aarch64 lint format

quickstart: $(VENV)/.bare $(if $(HAS_GPU),$(VENV)/.gpu)
	$(BIN)/python examples/quickstart.py

# For example: make test ARGS="tests/core -k cache"
test: $(VENV)/.dev
	-$(BIN)/python tests/ascend/fetch_headers.py
	$(BIN)/python -m pytest -n $(WORKERS) --dist worksteal $(ARGS)

# The oldest release of each dependency that the project declares. It downloads about 4 GB, most of it torch's.
oldest:
	$(PYTHON) tests/install/oldest.py $(VENV)-oldest

# The tests of threads and launches, with no GIL. For example: make free-threaded FREE_THREADED=/opt/bin/python3.14t
free-threaded:
	$(FREE_THREADED) -c 'import sys; sys.exit("t" not in sys.abiflags and "this Python is not free-threaded")'
	$(FREE_THREADED) -m venv $(VENV)-free-threaded
	$(VENV)-free-threaded/$(PIP) -e . -e 'plugins/cuda[headers]' pytest pytest-timeout hypothesis
	$(VENV)-free-threaded/bin/python -m pytest -q --target=cpu $(or $(ARGS),$(THREADED_TESTS))

# The CPU backend on an emulated Arm host: a quick share of its tests, or else those in ARGS. It needs Debian.
aarch64:
	$(PYTHON) tests/install/aarch64.py $(VENV)-aarch64 $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.bare: pyproject.toml | $(BIN)/python
	$(INSTALL) -e .
	touch $@

# A kernel on a GPU takes arrays that are already there, and torch is the usual way to make them.
$(VENV)/.gpu: $(VENV)/.bare plugins/cuda/pyproject.toml
	$(INSTALL) -e plugins/cuda '$(TORCH)'
	touch $@

$(VENV)/.dev: pyproject.toml plugins/cuda/pyproject.toml plugins/ascend/pyproject.toml plugins/webgpu/pyproject.toml | $(BIN)/python
	$(INSTALL) -e '.[dev,ray]' -e 'plugins/cuda[headers]' -e plugins/ascend -e plugins/webgpu '$(TORCH)'
	touch $@ $(VENV)/.bare
