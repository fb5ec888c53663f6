# Each target installs what it needs into a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
MARKS ?= not slow
ONEDAL_PYTHON ?= python3.14
ONEDAL_VENV ?= .venv-onedal

.PHONY: demo test lint bench bench-gpu onedal

demo: $(VENV)/has-demo
	$(BIN)/python examples/synthetic.py

test: $(VENV)/has-test
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal -m "$(MARKS)"

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/has-bench
	ONEDAL_VENV=$(ONEDAL_VENV) $(BIN)/python benchmarks/run.py

# Install JAX's accelerator extra into $(VENV) first. On a CPU this runs at reduced sizes.
bench-gpu: $(VENV)/has-bench
	$(BIN)/python benchmarks/accelerator.py

# oneDAL, a benchmark peer, imports only on Python 3.14. `make bench` skips its rows without this.
onedal:
	$(ONEDAL_PYTHON) -m venv --upgrade-deps $(ONEDAL_VENV)
	$(ONEDAL_VENV)/bin/python -m pip install --quiet --group onedal

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-demo: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[plot]"
	touch $@

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[examples]" --group $*
	touch $@
