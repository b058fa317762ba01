# Each target makes the virtual environment that it needs. `make test PYTHON=python3.12` picks one.
PYTHON ?= python3
VERSION := $(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
VENV ?= .venv-$(VERSION)
BIN := $(VENV)/bin
MAXTEXT_PYTHON ?= python3.12

.PHONY: demo test quick check bucket floors bench torture interop

demo: $(VENV)/installed
	$(BIN)/schemagen build
	$(BIN)/python -m examples.demo

test: $(VENV)/installed
	$(BIN)/python -m pytest -n 2 --dist loadgroup $(ARGS)

quick: $(VENV)/installed
	$(BIN)/python -m pytest -n 2 -m 'not slow' $(ARGS)

check: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/schemagen build --check
	$(BIN)/schemagen lock --check
	$(BIN)/schemagen lint

bucket: $(VENV)/installed
	tests/bucket/run $(BIN)/python -m pytest tests/bucket $(ARGS)

# The oldest Orbax and TensorStore that pyproject.toml allows, in front of the pinned ones.
floors: $(VENV)/installed
	$(BIN)/python -m pip install --quiet --compile --no-deps --upgrade --target $(VENV)/floors \
		$$(sed -nE 's/^  "(orbax-checkpoint|tensorstore)>=(.*)",/\1==\2/p' pyproject.toml)
	PYTHONPATH=$(abspath $(VENV)/floors) $(BIN)/python -m pytest -n 2 -m 'not slow' tests/runtime tests/interop tests/release $(ARGS)

bench: $(VENV)/installed
	$(BIN)/python -m benchmarks $(ARGS)

torture: $(VENV)/installed
	$(BIN)/python -m tests.support.damage
	$(BIN)/python -m tests.support.sweep disk
	tests/bucket/run $(BIN)/python -m tests.support.sweep bucket

interop: .venv-maxtext/installed
	.venv-maxtext/bin/python -m tests.interop.real_maxtext

# Without bytecode, importing JAX, Flax and Orbax takes ten seconds each time.
$(VENV)/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "schemagen needs Python 3.11 or later")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --compile -c constraints.txt -e '.[dev]'
	$(BIN)/python -m compileall -q schemagen
	touch $@

.venv-maxtext/installed: tests/interop/maxtext-requirements.txt
	$(MAXTEXT_PYTHON) -m venv .venv-maxtext
	.venv-maxtext/bin/python -m pip install --quiet --compile -r $<
	touch $@
