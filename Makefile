PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Most modules of the frameworks are never imported, so compiling them all would be wasted.
PIP := $(BIN)/pip install --quiet --no-compile
INSTALL ?= $(PIP)
EXTRAS := databases,datasets,flax,keras,privacy,ray,readstat,sftp,sites,tensorboard,tensorflow,torch
# What the slow tests and the examples need beside the extras.
TOOLS := datasets lightning matplotlib peft tensorboard transformers uv
# Flower pins old releases of our own dependencies, for servers that the tests do not start.
FLOWER := --no-deps flwr==1.42.0 grpcio-health-checking iterators pycryptodome
# Any release from 2.6 works. Pinned so that a machine with a CPU build of it at hand uses that.
TORCH ?= torch==2.13.0
# How many random programs `make fuzz` draws for each test, and the seed of the first.
SEEDS ?= 500
FROM ?= 0

.PHONY: demo test test-slow test-all test-lowest rules fuzz gpu lint docs extras

demo: $(VENV)/.core  ## Train, evaluate and count words on real data
	$(BIN)/covey demo

test: $(VENV)/.dev  ## The quick tests; those that need an absent extra are skipped
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

test-slow: extras  ## Every framework, Ray, the examples and the statistical audits
	$(BIN)/pytest -n 2 --dist loadfile -m slow --ignore tests/ray
	$(BIN)/pytest -n 2 -m slow tests/ray

test-all: extras test test-slow

test-lowest: $(VENV)/lowest/.extras  ## All tests, on the oldest versions that pyproject.toml allows
	$(MAKE) test-all VENV=$(VENV)/lowest

rules: $(VENV)/.dev  ## Switch off each rule of the policy in turn: some test must then fail
	$(BIN)/python tests/queries/rules.py

fuzz: $(VENV)/.dev  ## Many random programs: the runtimes and the passes against the reference
	COVEY_FUZZ_SEEDS=$(SEEDS) COVEY_FUZZ_FROM=$(FROM) $(BIN)/pytest -n auto -m fuzz tests/runtime tests/compiler

gpu: | $(BIN)/python  ## Check and time the GPU strategy and PyTorch's engines on an NVIDIA card
	$(INSTALL) uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(VENV)/gpu
	$(BIN)/uv pip install --quiet --python $(VENV)/gpu --editable ".[flax,torch]" "jax[cuda13]" transformers
	$(VENV)/gpu/bin/python benchmarks/gpu.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev  ## The manual as a site in build/docs. A broken link or anchor fails
	$(BIN)/mkdocs build

extras: $(VENV)/.extras

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.core requirements-dev.txt
	$(INSTALL) --editable ".[databases,datasets,privacy,sites]" --requirement requirements-dev.txt
	touch $@

$(VENV)/.extras: $(VENV)/.dev
	$(PIP) "$(TORCH)"
	$(INSTALL) --editable ".[$(EXTRAS)]" $(TOOLS)
	$(INSTALL) $(FLOWER)
	touch $@

# Every lower bound becomes a pin. On Linux this downloads PyTorch's CUDA build, about 3 GB.
$(VENV)/lowest/.extras: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(INSTALL) uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	grep -oE '[[:alnum:]-]+>=[0-9.]+' pyproject.toml | tr '>' = > $(@D)/pins.txt
	$(BIN)/uv pip install --quiet --python $(@D) --constraint $(@D)/pins.txt \
		--editable ".[$(EXTRAS)]" --requirement requirements-dev.txt $(TOOLS)
	$(BIN)/uv pip install --quiet --python $(@D) $(FLOWER)
	touch $(@D)/.core $(@D)/.dev $@
