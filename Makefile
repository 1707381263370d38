PYTHON ?= python3
BIN := .venv/bin
.PHONY: run test install tools gen lint format constraints

run: install
	@$(BIN)/python examples/first_run.py

test: install
	$(BIN)/pytest -n 2 --dist loadfile

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/uv || { $(PYTHON) -m venv .venv && $(BIN)/pip install --constraint constraints.txt uv; }
	$(BIN)/uv pip install --python $(BIN)/python --compile-bytecode --constraint constraints.txt --editable . --group dev
	touch $@

tools: install
	scripts/install_tools.sh

gen: install
	$(BIN)/buf format --write
	$(BIN)/python scripts/generate_stubs.py

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint
	$(BIN)/buf format --diff --exit-code

# Pins whatever pyproject.toml has gained, and keeps the other pins.
constraints:
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		pyproject.toml --group dev --output-file constraints.txt
