VERSION := $(shell cat .python-version)
BIN := .venv/bin
IS_REQUIRED := -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != "$(VERSION)")'
# The first interpreter of the required version. `make PYTHON=path` names another.
PYTHON ?= $(shell for python in python$(VERSION) python3 python $$(uv python find $(VERSION) 2>/dev/null); do \
	"$$python" $(IS_REQUIRED) 2>/dev/null && echo "$$python" && break; done)

.PHONY: demo test lint

demo: .venv/product
	$(BIN)/hil run liver-hifu

# Three workers also suit two cores, since the tests on the wall clock mostly sleep.
test: .venv/dev
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 3 --dist worksteal

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/python-$(VERSION):
	$(if $(PYTHON),,$(error hil needs Python $(VERSION). Install it from python.org, or with `uv python install $(VERSION)`))
	"$(PYTHON)" -m venv --clear .venv
	touch $@

.venv/product: .venv/python-$(VERSION) pyproject.toml
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/dev: .venv/product
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
