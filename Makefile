# Each target makes the virtual environment that it needs. `make test PYTHON=python3.12` picks one.
PYTHON ?= python3
VERSION := $(shell $(PYTHON) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
VENV ?= .venv-$(VERSION)
BIN := $(VENV)/bin
RUNTIME_TESTS := $(addprefix tests/,arrays checkpoint hosts run state storage tools weights)
OLDER ?= .venv-3.11
INTEROP_PYTHON ?= python3.12
TRAINERS := kauldron keras tunix

.PHONY: install demo finetune test quick gpu check bucket weights floors newest bench torture
.PHONY: bucket-gs bucket-moto bucket-weed interop interop-maxtext interop-transformers
.PHONY: $(TRAINERS:%=interop-%) upgrade

demo: $(VENV)/for-demo
	$(BIN)/schemagen build
	$(BIN)/python -m examples.demo

install: $(VENV)/installed

# `make finetune ARGS=runs/finetune` keeps the steps and the merged weights.
finetune: $(VENV)/installed
	$(BIN)/python -m examples.finetune $(ARGS)

# With SIDE=accelerator, every process treats its CPU arrays as it would an accelerator's.
ifeq ($(SIDE),accelerator)
test quick floors: export PYTHONPATH := $(abspath tests/support/accelerator)
endif

test: $(VENV)/installed
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

quick: $(VENV)/installed
	$(BIN)/python -m pytest -n 2 --dist worksteal -m 'not slow' $(ARGS)

# Runs in an environment of your own, which has a JAX for CUDA. One GPU is enough.
gpu: export XLA_PYTHON_CLIENT_PREALLOCATE := false
gpu:
	TEST_PLATFORMS=cuda,cpu $(PYTHON) -m pytest -m 'not slow and not four_devices' $(RUNTIME_TESTS) $(ARGS)
	$(PYTHON) -m examples.demo

check: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/schemagen build --check
	$(BIN)/schemagen lock --check
	$(BIN)/schemagen lint

# Each store has a network of its own, so two can run side by side.
bucket: $(VENV)/installed
	$(MAKE) --jobs=2 --output-sync bucket-moto bucket-gs bucket-weed

bucket-gs: $(VENV)/installed
	tests/bucket/run $(BIN)/python -m pytest tests/bucket $(ARGS)

bucket-moto: $(VENV)/installed
	tests/bucket/run-s3 moto $(BIN)/python -m pytest tests/bucket $(ARGS)

bucket-weed: $(VENV)/installed
	tests/bucket/run-s3 weed $(BIN)/python -m pytest tests/bucket/test_seaweed.py

# Downloads a few small models from the Hugging Face Hub.
weights: $(VENV)/installed
	$(BIN)/python -m pytest tests/downloads $(ARGS)

# The oldest Orbax, TensorStore and extras that pyproject.toml allows, in front of the pinned ones.
floors: export PYTHONPATH := $(abspath $(VENV)/floors)$(if $(PYTHONPATH),:$(PYTHONPATH))
floors: $(VENV)/installed
	$(BIN)/python -m pip install --quiet --compile --no-deps --upgrade --target $(VENV)/floors \
		$$($(BIN)/python -m tests.support.floors)
	$(BIN)/python -m pytest -n 2 --dist worksteal -m 'not slow or floors' $(ARGS)
	$(MAKE) --jobs=2 --output-sync bucket-moto bucket-gs ARGS='-m floors'

# The restart matrix, with each first life in the environment that OLDER names.
upgrade: $(VENV)/installed
	FIRST_PYTHON=$(abspath $(OLDER))/bin/python $(BIN)/python -m pytest tests/restarts $(ARGS)

# What a user gets today: a wheel, installed outside the checkout with no constraints file.
newest:
	PYTHON=$(PYTHON) .ci/newest

bench: $(VENV)/installed
	$(BIN)/python -m benchmarks $(ARGS)
	$(BIN)/python -m benchmarks.preemption
	$(BIN)/python -m benchmarks.sigterm
	$(BIN)/python -m benchmarks.loop
	$(BIN)/python -m benchmarks.gil
	$(BIN)/python -m benchmarks.health
	$(BIN)/python -m benchmarks.meshes
	$(BIN)/python -m benchmarks.weights
	$(BIN)/python -m benchmarks.frozen
	$(BIN)/python -m benchmarks.sharing
	$(BIN)/python -m benchmarks.coordinator
	$(BIN)/python -m benchmarks.scale_save
	tests/bucket/run $(BIN)/python -m benchmarks.life
	tests/bucket/run $(BIN)/python -m benchmarks.scale_restore

torture: $(VENV)/installed
	$(BIN)/python -m tests.support.damage
	$(BIN)/python -m tests.support.sweep disk
	tests/bucket/run $(BIN)/python -m tests.support.sweep bucket
	tests/bucket/run-s3 weed $(BIN)/python -m tests.support.sweep bucket

interop: interop-maxtext interop-transformers $(TRAINERS:%=interop-%)

interop-maxtext: .venv-maxtext/installed
	.venv-maxtext/bin/python -m tests.interop.real_maxtext

# Each takes turns with schemagen on one run, in a network that holds only loopback.
$(TRAINERS:%=interop-%): interop-%: .venv-%/installed
	PYTHONPATH=$(CURDIR) tests/interop/offline .venv-$*/bin/python -m tests.interop.real_$*

interop-transformers: $(VENV)/installed .venv-torch/installed
	$(BIN)/python -m tests.interop.real_transformers .venv-torch/bin/python

# Without bytecode, importing JAX, Flax and Orbax takes ten seconds each time.
# Hydra has a folder of its own, since it needs an older OmegaConf than the pinned one.
$(VENV)/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "schemagen needs Python 3.11 or later")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --compile -c constraints.txt -e '.[dev]'
	$(BIN)/python -m pip install --quiet --compile --upgrade --target $(VENV)/hydra hydra-core==1.3.8
	$(BIN)/python -m compileall -q schemagen
	touch $@ $(VENV)/for-demo

$(VENV)/for-demo: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --compile -c constraints.txt -e '.[grain]'
	touch $@

.venv-maxtext/installed: tests/interop/maxtext-requirements.txt
	$(INTEROP_PYTHON) -m venv .venv-maxtext
	.venv-maxtext/bin/python -m pip install --quiet --compile -r $<
	touch $@

$(TRAINERS:%=.venv-%/installed): .venv-%/installed: tests/interop/%-requirements.txt
	$(INTEROP_PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet --compile -r $< -e .
	touch $@

# PyTorch comes from conda-forge, which has a build without CUDA.
.venv-torch/installed: tests/interop/torch-requirements.txt
	@command -v micromamba >/dev/null || { echo "This target needs micromamba." >&2; exit 1; }
	micromamba create --quiet --yes --prefix $(abspath .venv-torch) --override-channels -c conda-forge \
		python=3.12 pytorch-cpu=2.13.0 numpy pip
	.venv-torch/bin/python -m pip install --quiet -r $<
	touch $@
