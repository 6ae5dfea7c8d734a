PYTHON ?= python$(file < .python-version)
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: demo lint test-quick test lock

demo: .venv/installed
	$(BIN)/ledom demo

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

test-quick: .venv/installed
	$(PYTEST) -m "not slow and not gpu"

test: lint
	$(BIN)/python -m compileall -q ledom  # under PYTHONDONTWRITEBYTECODE, every subprocess would compile it
	$(PYTEST)

.venv/installed: requirements.txt pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --no-deps --no-compile --requirement requirements.txt
# On every core, where pip uses one. Half of the source is in oci and in packages' tests, which nothing imports.
	$(BIN)/python -m compileall -qq -j 0 -x 'site-packages/(oci|.*/tests)/' .venv/lib || true  # some packages ship templates
	$(BIN)/pip install --no-deps --editable .
	touch $@

# Needs uv. Pins that still fit pyproject.toml are kept.
lock:
	uv pip compile pyproject.toml --extra dev --group streaming --python-version $(file < .python-version) --no-header --no-annotate --output-file requirements.txt
