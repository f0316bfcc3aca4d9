# Every target makes the virtual environment that it needs. If PYTHON is not 3.11 or 3.12, one is found or downloaded.
PYTHON ?= python3
VENV ?= .venv
EXAMPLES_VENV ?= $(VENV)-examples
# Extras of pyproject.toml: for building and serving, and in addition for the tests and the linters.
EXTRAS ?= huggingface,s3
DEV_EXTRAS := dev,huggingface,peft,ray,s3
# No ray here: NeMo needs an older `packaging` than the pinned virtualenv, and pip would search for ever.
EXAMPLES_EXTRAS := dev,examples,huggingface,nemo,peft,s3
ARGS ?=
# The image to build or publish, such as registry.example.com/speech:1
export TAG ?= triton-builder-models:latest

BIN := $(VENV)/bin
READY := $(VENV)/.installed-$(EXTRAS)
# With a GPU and an engine, plans are built by the TensorRT of the server that will load them.
ENGINE_ANSWERS := $(BIN)/python -c 'from triton_builder.system.containers.engine import connect; connect()'
IN_CONTAINER ?= $(shell { nvidia-smi -L && $(ENGINE_ANSWERS); } >/dev/null 2>&1 && echo --in-container)

.DEFAULT_GOAL := help
.PHONY: help install install-dev build-repo build-in-container image publish validate serve bench
.PHONY: test test-unit test-planted test-slow test-ray test-hub test-operators test-examples test-containers test-gpu benchmarks gpu
.PHONY: lint lint-workflows format schema

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  %-19s %s\n", $$1, $$2}' Makefile

$(VENV)/.installed-%: pyproject.toml constraints.txt
	@$(PYTHON) tools/make_venv.py $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[$*]'
	@touch $@

install: $(READY) ## Make the virtual environment, with what building and serving need

install-dev: $(READY) ## Add what the tests and the linters need
	@$(MAKE) --no-print-directory --silent $(VENV)/.installed-$(DEV_EXTRAS)

build-repo: $(READY) ## Build builder.yaml into model_repository/; ARGS go to triton-builder build
	$(BIN)/triton-builder build $(IN_CONTAINER) $(ARGS)

build-in-container: $(READY) ## The same in the builder image, validated in the Triton container
	$(BIN)/triton-builder build --in-container $(ARGS)

image: $(READY) ## Build and validate the serving image TAG from model_repository/
	$(BIN)/triton-builder image model_repository --tag "$$TAG" $(ARGS)

publish: $(READY) ## The same, then push it
	$(BIN)/triton-builder image model_repository --tag "$$TAG" --push $(ARGS)

validate: $(READY) ## Replay model_repository's recorded cases on Triton
	$(BIN)/triton-builder validate model_repository $(ARGS)

serve: $(READY) ## Serve model_repository on ports 8000 (HTTP) and 8001 (gRPC)
	$(BIN)/triton-builder serve model_repository $(ARGS)

bench: $(READY) ## Measure model_repository's latency and throughput
	$(BIN)/triton-builder bench model_repository $(ARGS)

test: install-dev ## Run the tests, on a real Triton and TensorRT-RTX
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile $(ARGS)

test-unit: install-dev ## Test the verdict's rules and the measures, in seconds
	$(BIN)/pytest tests/unit $(ARGS)

test-planted: install-dev ## Plant faults in the answers of real architectures, and report the share that is caught
	$(BIN)/pytest -m planted -s tests/verification $(ARGS)

test-slow: install-dev ## Build Whisper and transcribe speech (needs espeak-ng); fill a disk; install; deploy under a live Triton
	$(BIN)/pytest -m slow $(ARGS)

test-ray: install-dev ## Build on a Ray cluster of two nodes on loopback, and kill a worker
	$(BIN)/pytest -m ray $(ARGS)

test-hub: install-dev ## Run init and build on real models from the Hugging Face Hub
	$(BIN)/pytest -m hub $(ARGS)

test-operators: install-dev ## Run PyTorch's operator samples through each route, on edge values
	$(BIN)/pytest -m operators -n auto --maxprocesses 4 $(ARGS)

test-examples: ## Build every example with its real libraries, in an environment of its own (NeMo takes 1 GB)
	$(MAKE) VENV=$(EXAMPLES_VENV) EXTRAS=$(EXAMPLES_EXTRAS) install
	$(EXAMPLES_VENV)/bin/pytest -m examples -n 2 --dist loadfile $(ARGS)

test-containers: install-dev ## Test on private Podman and Docker engines and a registry (root, Debian; installs them)
	tests/containers/setup.sh
	$(BIN)/pytest -m containers $(ARGS)

test-gpu: install-dev ## Run the tests that need a GPU, with TensorRT if it is installed and else TensorRT-RTX
	$(BIN)/pytest -m gpu $(ARGS)

benchmarks: install-dev ## Measure the project's own speed and memory targets, in about an hour
	$(BIN)/python -m pip install --quiet --no-deps scikit-image  # for its photographs
	@status=0; for name in build_speed default_job second_machine scaling lint_scaling client_accuracy tuned_throughput formats bounds_cost check_memory generation peers embedding api_load request_memory precision; do \
		$(BIN)/python benchmarks/$$name.py $(ARGS) || status=1; \
	done; $(BIN)/python benchmarks/checkpoint_memory.py && exit $$status

gpu: ## Try the whole GPU path, as far as this machine allows, and write gpu-report.txt
	@MAKE='$(MAKE)' BIN='$(BIN)' tests/prove_gpu.sh

lint: install-dev ## Check style, layers and types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

lint-workflows: install-dev ## Check .github/workflows with actionlint, from PATH or else through micromamba
	command -v actionlint || test -x $(VENV)/tools/bin/actionlint \
		|| micromamba create --yes --quiet --prefix $(abspath $(VENV))/tools --channel conda-forge actionlint
	PATH="$$PATH:$(abspath $(VENV))/tools/bin" actionlint

format: install-dev ## Fix what ruff can
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

schema: $(READY) ## Regenerate the spec's JSON Schema
	$(BIN)/triton-builder schema > docs/builder.schema.json
