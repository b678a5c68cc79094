# `make run` uses python3 if it is new enough. The tests and benchmarks use the version in
# .python-version, because they need ONNX Runtime, which has no build for a later one.
TEST_PYTHON ?= python$(shell cat .python-version)
PYTHON ?= $(shell python3 -c 'import sys; sys.exit(sys.version_info < (3, 14))' 2>/dev/null \
	&& echo python3 || echo $(TEST_PYTHON))
TEST_BIN := .venv-test/bin

# pip compiles no bytecode, since most modules are never imported; Python caches the rest.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test bench

run: .venv/installed
	.venv/bin/inknet train

test: .venv-test/installed-test
	$(TEST_BIN)/ruff check .
	$(TEST_BIN)/ruff format --check .
	$(TEST_BIN)/mypy
	$(TEST_BIN)/lint-imports
	OPENBLAS_NUM_THREADS=1 $(TEST_BIN)/pytest --numprocesses 2 --dist worksteal

# ONLY selects benchmarks by name; see docs/performance.md.
bench: .venv-test/installed-bench
	$(TEST_BIN)/python -m benchmarks $(ONLY)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv --clear .venv
	.venv/bin/pip install --quiet --editable .
	touch $@

$(TEST_BIN)/pip: .python-version
	$(TEST_PYTHON) -m venv --clear .venv-test

.venv-test/installed-%: pyproject.toml $(TEST_BIN)/pip
	$(TEST_BIN)/pip install --quiet --no-compile --editable ".[$*]"
	touch $@
