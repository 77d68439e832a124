PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
MODELS := $(CURDIR)/.venv/models
export SWEEP_SERVERS ?= $(CURDIR)/.servers

.PHONY: run test test-long test-inductor test-bare bench bench-search docs lint soak servers install

run: .venv/.installed
	$(BIN)/python -m sweep.run $(ARGS)

test: .venv/.installed-dev
	$(BIN)/python -m pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder -m "not long" $(ARGS)

# The slowest tests, which CI leaves out.
test-long: .venv/.encoders
	HF_HUB_CACHE=$(MODELS) $(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m long $(ARGS)

# The tests of compiled code, with the C++ that Inductor writes for a CPU. It needs g++.
test-inductor: .venv/.installed-dev
	IPD_TEST_INDUCTOR=1 $(BIN)/python -m pytest tests/integration/ipd/test_gpu.py -k compiled $(ARGS)

# The environment of a bare GPU image: Python 3.12, the oldest supported torch, and ipd's libraries.
BARE := .venv/bare
BARE_PACKAGES := torch==2.11.0 numpy scipy pandas opencv-python-headless pillow safetensors joblib \
  threadpoolctl pyyaml scikit-image matplotlib hypothesis pytest pytest-timeout
BARE_TESTS := $(foreach name,gpu gpu_path fallbacks training,tests/integration/ipd/test_$(name).py)

test-bare: .venv/.installed $(BARE)/installed
	$(BIN)/python -m tests.helpers.preset_recipes > $(BARE)/presets.json
	IPD_TEST_PRESETS=$(BARE)/presets.json $(BARE)/bin/python -m pytest --confcutdir tests/integration/ipd $(BARE_TESTS) $(ARGS)

$(BARE)/installed:
	micromamba create --yes --quiet --prefix $(CURDIR)/$(BARE) --channel conda-forge python=3.12 pip
	$(BARE)/bin/python -m pip install --quiet $(BARE_PACKAGES)
	@touch $@

bench: .venv/.installed
	@$(BIN)/python -m benchmarks $(ARGS)

bench-search: .venv/.installed-bench
	@$(BIN)/python -m benchmarks.search $(ARGS)

docs: .venv/.installed-dev
	$(BIN)/python -m docs.generate

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: .venv/.installed-dev servers
	$(BIN)/python -m tests.e2e.soak $(ARGS)

# SeaweedFS, PostgreSQL, Compose and nginx, for the local stack and the tests that need it.
servers: .servers/bin/nginx
.servers/bin/nginx:
	micromamba create --yes --quiet --prefix $(CURDIR)/.servers --channel conda-forge seaweedfs postgresql docker-compose nginx

install: .venv/.installed

# If the weights cannot be fetched, the tests that need them are skipped.
.venv/.encoders: .venv/.installed-dev
	-HF_HUB_CACHE=$(MODELS) $(BIN)/python tests/helpers/download_encoders.py && touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[render,dashboard,onnx,stack]'
	@touch $@

.venv/.installed-bench: .venv/.installed
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[bench]'
	@touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@ .venv/.installed
