PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-timed timed lint

demo: .venv/installed
	$(BIN)/taichi-gateway demo $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest -n auto --dist worksteal $(ARGS)

# Both install vLLM in .venv/timed.
test-timed: .venv/installed-dev
	$(BIN)/python -m loadtests.timed --install
	TAICHI_TEST_TIMED=1 $(BIN)/pytest tests/timed $(ARGS)

timed: .venv/installed-dev
	$(BIN)/python -m loadtests.timed $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@ .venv/installed
