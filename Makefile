PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-slow lint

run: .venv/ready
	$(BIN)/nucfl run

test: .venv/ready
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not slow"

test-slow: .venv/ready
	$(BIN)/pytest -q -n 2 --dist loadfile -m slow

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(PIP_FLAGS) --editable '.[simulation,export,dev]'
	touch $@
