# Each target makes its own virtual environment: only Python 3.11+ and make are needed.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-slow lint run-linters docs notebooks calibrate benchmark

demo: $(VENV)/.has-base
	$(BIN)/python demo.py

test: $(VENV)/.has-test
	$(BIN)/python -m pytest -q -n auto --dist loadfile -m "not slow"

test-slow: $(VENV)/.has-test
	$(BIN)/python -m pytest -q -n auto --dist loadfile -m slow

# In an environment of its own, so that its older NumPy is never the one that tests run on.
lint:
	$(MAKE) run-linters VENV=$(VENV)/lint

run-linters: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.has-docs
	$(BIN)/sphinx-build -W -q docs build/docs

# Rewrites the committed outputs.
notebooks: $(VENV)/.has-docs
	TQDM_DISABLE=1 $(BIN)/jupyter nbconvert --to notebook --execute --inplace \
		--ExecutePreprocessor.record_timing=False notebooks/*.ipynb

calibrate: $(VENV)/.has-test
	TQDM_DISABLE=1 $(BIN)/python tests/calibration.py

benchmark: $(VENV)/.has-base
	$(BIN)/python benchmarks/speed.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
