PYTHON ?= python3
BIN := .venv/bin
BIOME := npx --yes @biomejs/biome@$(shell sed -n 's|.*schemas/\([0-9.]*\)/.*|\1|p' biome.json)

.PHONY: demo test test-all coverage lint format generate benchmark soak

demo: .venv/.package-installed
	$(BIN)/trainer-watcher demo

# MARKERS selects the tests. `test-all` clears it.
MARKERS ?= not (slow or integration or corpus)
test: .venv/.group-test
	$(BIN)/pytest -n auto --maxprocesses 4 -m '$(MARKERS)' $(PYTEST_OPTIONS)

test-all: .venv/.group-trainer
	$(MAKE) test MARKERS=

coverage:
	$(MAKE) test PYTEST_OPTIONS=--cov

lint: .venv/.group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIOME) ci

format: .venv/.group-lint
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
	$(BIOME) check --write

generate: .venv/.group-test
	$(BIN)/python -m deploy.generate

benchmark: .venv/.group-test .venv/.group-peers .venv/.group-trainer
	$(BIN)/python -m benchmarks.speed

soak: .venv/.group-test
	$(BIN)/python -m benchmarks.soak

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.package-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

# A dependency group of pyproject.toml.
.venv/.group-%: .venv/.package-installed
	$(BIN)/pip install --quiet --group $*
	@touch $@
