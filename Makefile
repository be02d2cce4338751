PYTHON ?= python3
BIN := .venv/bin
FLOOR_PYTHON ?= python3.10
FLOOR := .venv-floor
NEWEST := .venv-newest
LIBRARIES := .venv-libraries

.PHONY: bench demo figures floor gpu libraries newest quick test

demo: .venv/installed
	$(BIN)/gencallbacks demo

quick: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pytest -n 2 --dist worksteal -q -m "not slow"

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n 2 --dist worksteal -q

# The tests on the oldest Python and the oldest dependencies that pyproject.toml allows.
# One test reads a run with `wandb leet`, which the oldest wandb lacks. tests/show/test_wandb.py covers that version.
floor: $(FLOOR)/installed
	$(FLOOR)/bin/pytest -n 2 --dist worksteal -q -k "not (lost_or_moved and wandb_run)" $(PYTEST_ARGS)

# The tests on the newest Python that pyproject.toml allows, with conda-forge's torch. It needs micromamba.
newest: $(NEWEST)/installed
	$(NEWEST)/bin/pytest -n 2 --dist worksteal -q $(PYTEST_ARGS)

# The callback in other people's libraries. Their pins must not reach the tests' environment.
libraries: $(LIBRARIES)/installed
	$(LIBRARIES)/bin/python -m experiments.libraries

bench: .venv/installed-dev
	$(BIN)/python -m experiments.bench

# On a real GPU. Without one the tests use a simulated one, and the benchmarks the CPU at small size.
gpu: .venv/installed-dev
	$(BIN)/pytest -q tests/gpu
	$(BIN)/python -m experiments.bench device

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

$(NEWEST)/installed: pyproject.toml
	micromamba create -y -p ./$(NEWEST) -c conda-forge python=3.13 pip pytorch-cpu "torchvision=*=cpu*"
	$(NEWEST)/bin/python -m pip install -e '.[dev]'
	touch $@

$(LIBRARIES)/installed: pyproject.toml
	$(PYTHON) -m venv $(LIBRARIES)
	$(LIBRARIES)/bin/pip install -e . lightning transformers chemprop 'darts[torch]' neuralforecast \
		pytorch-forecasting pytorch-tabular segmentation-models-pytorch
	touch $@

# With --no-deps, lower bounds that contradict each other fail the install instead of being raised silently.
# Test tools are the newest that fit, except `lightning`, which must equal `pytorch-lightning`.
$(FLOOR)/installed: pyproject.toml
	$(FLOOR_PYTHON) -m venv --clear $(FLOOR)
	$(FLOOR)/bin/pip install --upgrade setuptools uv
	$(FLOOR)/bin/uv pip compile --python $(FLOOR) --resolution lowest-direct --no-deps --no-annotate \
		--extra ray --extra timm --extra workspace pyproject.toml -o $(FLOOR)/pins.txt
	$(FLOOR)/bin/uv pip install --python $(FLOOR) --compile-bytecode -r $(FLOOR)/pins.txt -e '.[dev]' \
		"$$(sed -n 's/^pytorch-lightning==/lightning==/p' $(FLOOR)/pins.txt)"
	touch $@
