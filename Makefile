PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint $(CONSTRAINTS) --editable
INSTALL_DATASETS := $(BIN)/python -m pip install --quiet --no-compile --no-deps datasets==5.0.1 trl==1.21.0
# Python then compiles only what it imports, and does so once.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test pytest lint wheel bench bench-gpu test-lowest

demo: $(VENV)/.base
	$(BIN)/samplewise train image --run runs/demo
	$(BIN)/samplewise eval runs/demo

test: lint pytest

pytest: $(VENV)/.dev $(VENV)/minio
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel:
	PYTHON=$(PYTHON) bash tests/wheel.sh

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks.speed $(ARGS)

bench-gpu: $(VENV)/.bench
	$(BIN)/python -m benchmarks.gpu_parts $(ARGS)

test-lowest:
	mkdir -p .venv-lowest
	$(PYTHON) tests/lowest.py > .venv-lowest/bounds
	cmp -s .venv-lowest/bounds .venv-lowest/constraints.txt || cp .venv-lowest/bounds .venv-lowest/constraints.txt
	$(MAKE) pytest VENV=.venv-lowest CONSTRAINTS=.venv-lowest/constraints.txt

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The S3 server of the tests. Without it they are skipped, or fail if CI=true.
$(VENV)/minio: | $(BIN)/python
	-command -v micromamba && micromamba create --yes --quiet --prefix $(abspath $@) --channel conda-forge minio-server

$(VENV)/.base: pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	$(INSTALL) .
	touch $@

$(VENV)/.dev: pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	$(INSTALL) ".[all,nanopore,s3,mlflow,wandb,examples,dev,for-datasets]"
	$(INSTALL_DATASETS)
	touch $@ $(VENV)/.base

$(VENV)/.bench: pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	$(INSTALL) ".[bench,for-datasets]"
	$(INSTALL_DATASETS)
	touch $@ $(VENV)/.base
