# Each target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
# The release that the tests and figures use. Any torch in pyproject.toml's range will do.
TORCH ?= torch==2.13.0
BIN = $(VENV)/bin

.PHONY: quickstart test lint

quickstart: $(VENV)/ready
	$(BIN)/rlhf-ray train jobs/quickstart.yaml

test: $(VENV)/ready
	$(BIN)/pytest

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(VENV)/ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[dev]"
	touch $@
