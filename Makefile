PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-live install tools gen lint chaos simulate bench bench-scale constraints

run: install
	@$(BIN)/python examples/first_run.py

test: install
	$(BIN)/pytest --numprocesses 3 --dist loadfile

test-live: install
	LIVE_TESTS=1 $(BIN)/pytest tests/live

# Compiled here, since every command would do it again where PYTHONDONTWRITEBYTECODE is set.
install: .venv/.installed
	@$(BIN)/python -m compileall -q services/runyard gen

.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/uv || { $(PYTHON) -m venv .venv && $(BIN)/pip install --constraint constraints.txt uv; }
	$(BIN)/uv pip install --python $(BIN)/python --compile-bytecode --constraint constraints.txt --editable '.[pydantic-ai]' --group dev
	touch $@

tools: install
	scripts/install_tools.sh

services/console/node_modules: services/console/package-lock.json
	cd services/console && npm ci --no-audit --no-fund
	touch $@

gen: install services/console/node_modules
	$(BIN)/buf format --write
	$(BIN)/python scripts/generate_stubs.py
	$(BIN)/python scripts/configuration_page.py
	$(BIN)/python deploy/chart_schema.py
	cd services/console && npm run lint && npm run build

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint
	for api in tests/stored/*/api.binpb.gz; do $(BIN)/buf breaking --against $$api || exit; done

chaos: tools
	$(BIN)/python -m bench.chaos $(ARGS)

simulate: install
	$(BIN)/python -m bench.simulation $(ARGS)

bench: tools
	$(BIN)/python -m bench.cost $(ARGS)

bench-scale: tools
	$(BIN)/python -m bench.scale $(ARGS)
	$(BIN)/python -m bench.retrieval_scale

# Pins whatever pyproject.toml has gained, and keeps the other pins.
constraints:
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		pyproject.toml --all-extras --group dev --output-file constraints.txt
