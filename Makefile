PYTHON ?= python3
# The newest that TensorFlow supports.
NEWEST_PYTHON ?= python3.14
BIN := .venv/bin

.PHONY: install demo test test-all test-newest test-systems lint

install: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[dev]'
	touch $@

# For the tests in a browser: axe-core and ONNX Runtime Web.
tests/node_modules: tests/package.json
	npm install --prefix=tests --no-package-lock --ignore-scripts --no-audit --no-fund --silent
	touch $@

demo: install
	$(BIN)/coaching train --config=digits --workdir=runs/demo

# Many tests start the command anew. pip compiled nothing, so the first import must keep its bytecode.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -q -n auto --maxprocesses=4 --dist=loadfile

test: install
	$(PYTEST) -m 'not slow'

test-all: install tests/node_modules
	$(PYTEST)

.venv/newest/installed: pyproject.toml
	$(NEWEST_PYTHON) -m venv .venv/newest
	.venv/newest/bin/python -m pip install --quiet --no-compile --editable '.[dev]'
	touch $@

# A newer Python resolves to newer packages. These are the tests that need TensorFlow, a streamed run among them.
test-newest: .venv/newest/installed
	PYTHONDONTWRITEBYTECODE= .venv/newest/bin/pytest -q --disable-warnings \
		tests/data/test_shards.py::test_the_high_data_recipe_from_shards_to_another_image_size \
		tests/data/test_tfds_builders.py::test_open_images \
		'tests/experiment/test_export.py::test_another_runtime_gives_the_same_predictions[savedmodel]'

test-systems: install
	PYTHONDONTWRITEBYTECODE= tests/systems/run

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
