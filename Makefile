# Each target sets up what it needs in $(VENV). `make test EXTRAS="sycl examples"` adds extras.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
EXTRAS ?=

# The demo takes the CUDA libraries only where there is a card. The tests compile kernels without.
CARD := $(if $(shell command -v nvidia-smi),cuda)
NVRTC := $(if $(filter Linux,$(shell uname -s)),cuda)
extras = $(addprefix $(VENV)/.with-,$(1) $(EXTRAS))

.PHONY: demo test lint
.NOTPARALLEL:

demo: $(VENV)/.ready $(call extras,$(CARD))
	$(BIN)/python examples/quantized_layer.py

test: $(call extras,test $(NVRTC))
	$(BIN)/python -m pytest -n auto --maxprocesses 8 $(ARGS)

lint: $(call extras,lint)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.ready: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

$(VENV)/.with-%: $(VENV)/.ready
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@
