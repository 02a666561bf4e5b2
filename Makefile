PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt -e

.PHONY: demo test test-nodes lint

demo: .venv/.installed
	$(BIN)/rollmill demo

# Three processes fill two cores, since tests also wait.
test: .venv/.installed-dev
	$(BIN)/pytest -q -n 3 --dist worksteal

# Needs root, iproute2 and nftables.
test-nodes: .venv/.installed-cluster
	ROLLMILL_TEST_NODES=1 $(BIN)/pytest -q -n 2 --dist loadgroup tests/cluster/test_nodes.py tests/cluster/test_jobs.py

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Also puts pip into a .venv that uv made.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "rollmill needs Python 3.11 or later: make PYTHON=python3.12")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m ensurepip --default-pip >/dev/null

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	@touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[dev]'
	@touch $@ .venv/.installed

.venv/.installed-cluster: .venv/.installed-dev
	$(INSTALL) '.[dev,cluster]'
	@touch $@
