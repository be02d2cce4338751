PYTHON ?= python3
BIN := .venv/bin

.PHONY: bench demo figures test

demo: .venv/installed
	$(BIN)/gencallbacks demo

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n 2 --dist worksteal -q

bench: .venv/installed-dev
	$(BIN)/python -m experiments.bench

figures: .venv/installed-dev
	$(BIN)/python -m experiments figures

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e '.[dev]'
	touch $@ .venv/installed
