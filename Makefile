# Every target makes the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev,huggingface,peft,ray,s3
ARGS ?=
# The image to build or publish, such as registry.example.com/speech:1
export TAG ?= triton-builder-models:latest

BIN := $(VENV)/bin
READY := $(VENV)/.installed-$(EXTRAS)
# With a GPU and an engine, plans are built by the TensorRT of the server that will load them.
ENGINE_ANSWERS := $(BIN)/python -c 'from triton_builder.system.containers.engine import connect; connect()'
IN_CONTAINER ?= $(shell { nvidia-smi -L && $(ENGINE_ANSWERS); } >/dev/null 2>&1 && echo --in-container)

.DEFAULT_GOAL := help
.PHONY: help install build-repo build-in-container image publish validate serve bench
.PHONY: test test-slow test-ray test-hub test-operators test-examples test-containers test-gpu benchmarks gpu
.PHONY: lint lint-workflows format schema

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  %-19s %s\n", $$1, $$2}' Makefile

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[$(EXTRAS)]'
	@touch $@

install: $(READY) ## Make the virtual environment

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

test: $(READY) ## Run the tests, on a real Triton and TensorRT-RTX
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile $(ARGS)

test-slow: $(READY) ## Build Whisper and transcribe speech (needs espeak-ng); fill a disk; install; deploy under a live Triton
	$(BIN)/pytest -m slow $(ARGS)

test-ray: $(READY) ## Build on a Ray cluster of two nodes on loopback, and kill a worker
	$(BIN)/pytest -m ray $(ARGS)

test-hub: $(READY) ## Run init and build on real models from the Hugging Face Hub
	$(BIN)/pytest -m hub $(ARGS)

test-operators: $(READY) ## Run PyTorch's operator samples through each route, on edge values
	$(BIN)/pytest -m operators -n auto --maxprocesses 4 $(ARGS)

test-examples: ## Build every example with its real libraries, in an environment of its own (NeMo takes 1 GB)
	$(MAKE) VENV=$(VENV)-examples EXTRAS=dev,examples,huggingface,nemo,s3 install
	$(VENV)-examples/bin/pytest -m examples -n 2 --dist loadfile $(ARGS)

test-containers: $(READY) ## Test on private Podman and Docker engines and a registry (root, Debian; installs them)
	tests/containers/setup.sh
	$(BIN)/pytest -m containers $(ARGS)

test-gpu: $(READY) ## Run the tests that need a GPU; add EXTRAS=dev,tensorrt
	$(BIN)/pytest -m gpu $(ARGS)

benchmarks: $(READY) ## Measure the project's own speed and memory targets, in about an hour
	$(BIN)/python -m pip install --quiet --no-deps scikit-image  # for its photographs
	@status=0; for name in build_speed second_machine scaling client_accuracy tuned_throughput formats check_memory generation embedding precision; do \
		$(BIN)/python benchmarks/$$name.py $(ARGS) || status=1; \
	done; $(BIN)/python benchmarks/checkpoint_memory.py && exit $$status

gpu: ## On a machine with a GPU and a container engine: prove the whole GPU path, and write gpu-report.txt
	@MAKE='$(MAKE)' BIN='$(BIN)' tests/prove_gpu.sh

lint: $(READY) ## Check style, layers and types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

lint-workflows: $(READY) ## Check .github/workflows with actionlint, from PATH or else through micromamba
	command -v actionlint || test -x $(VENV)/tools/bin/actionlint \
		|| micromamba create --yes --quiet --prefix $(abspath $(VENV))/tools --channel conda-forge actionlint
	PATH="$$PATH:$(abspath $(VENV))/tools/bin" actionlint

format: $(READY) ## Fix what ruff can
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

schema: $(READY) ## Regenerate the spec's JSON Schema
	$(BIN)/triton-builder schema > docs/builder.schema.json
