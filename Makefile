# Every target makes the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev,whisper
ARGS ?=

BIN := $(VENV)/bin
READY := $(VENV)/.installed-$(EXTRAS)

.DEFAULT_GOAL := help
.PHONY: help install build-repo validate serve test test-slow test-gpu lint format schema

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  %-16s %s\n", $$1, $$2}' Makefile

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[$(EXTRAS)]'
	@touch $@

install: $(READY) ## Make the virtual environment

build-repo: $(READY) ## Build builder.yaml into model_repository/; ARGS go to triton-builder build
	$(BIN)/triton-builder build $(ARGS)

validate: $(READY) ## Replay model_repository's recorded cases on Triton
	$(BIN)/triton-builder validate model_repository $(ARGS)

serve: $(READY) ## Serve model_repository on ports 8000 (HTTP) and 8001 (gRPC)
	$(BIN)/triton-builder serve model_repository $(ARGS)

test: $(READY) ## Run the tests, on a real Triton and TensorRT-RTX
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile $(ARGS)

test-slow: $(READY) ## Build Whisper and transcribe speech (needs espeak-ng); install from a wheel and from git
	$(BIN)/pytest -m slow $(ARGS)

test-gpu: $(READY) ## Run the tests that need a GPU; add EXTRAS=dev,tensorrt
	$(BIN)/pytest -m gpu $(ARGS)

lint: $(READY) ## Check style and types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(READY) ## Fix what ruff can
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

schema: $(READY) ## Regenerate the spec's JSON Schema
	$(BIN)/triton-builder schema > docs/builder.schema.json
