# STACK picks the versions: new, mid, old or oldest. ARGS goes to the demo, to pytest or to the benchmarks.
STACK ?= new
PYTHON ?= python3
VENV := .venv-$(STACK)
BIN := $(VENV)/bin
PINS := requirements/$(STACK).txt
PROGRAMS ?= $(basename $(notdir $(wildcard requirements/programs/*.txt)))
# Most of the installed modules are never imported, so Python compiles each on first use, and keeps the result.
INSTALL := $(BIN)/pip install -qq --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench chaos matrix sweep programs program test-nvme wheels test-gpu test-gpu-quick venv

demo: $(VENV)/.demo
	$(BIN)/python -m ds_peft_patch demo $(ARGS)

test: venv
	$(BIN)/python -m pytest $(ARGS)

lint: venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: venv
	$(BIN)/python -m benchmarks $(ARGS)

chaos: venv
	CHAOS_SEEDS=0-499 $(BIN)/python -m pytest tests/ranks/test_chaos.py $(ARGS)

test-nvme: venv
	NVME=1 $(BIN)/python -m pytest tests/weights/test_formats.py $(ARGS)

sweep: venv
	HF_HUB_OFFLINE=1 $(BIN)/python tests/sweep/run.py $(ARGS)

# Each program has a venv of its own, as their pins conflict.
programs:
	status=0; for name in $(PROGRAMS); do \
	  $(MAKE) -s program STACK=$$name PINS=requirements/programs/$$name.txt || status=1; done; exit $$status

program: $(VENV)/.demo
	$(BIN)/python tests/programs/run.py $(STACK) $(ARGS)

matrix:
	$(PYTHON) tests/matrix.py

# These use $(PYTHON) with the torch that it has. `make wheels` prepares them for a machine with no network.
ON_GPU := PYTHONPATH=$(CURDIR)/.gpu $(PYTHON) -m pytest --zero3-gpu
TO_GPU := $(PYTHON) -m pip install -qq --no-deps --upgrade --target .gpu

test-gpu: test-gpu-quick
	$(ON_GPU) -m zero3 --ignore tests/test_quick.py $(ARGS)

test-gpu-quick:
	$(TO_GPU) $(if $(wildcard wheels),--no-index --find-links wheels) -r requirements/gpu.txt
	$(TO_GPU) --no-build-isolation .
	$(ON_GPU) tests/test_quick.py $(ARGS)

wheels:
	$(PYTHON) -m pip wheel -qq --no-deps --wheel-dir wheels -r requirements/gpu.txt

venv: $(VENV)/.test

# torch goes first, as DeepSpeed's build looks for it.
$(VENV)/.demo: setup.cfg setup.py $(PINS)
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) $$(head -n 1 $(PINS))
	$(INSTALL) -r $(PINS) -e .
	touch $@

$(VENV)/.test: $(VENV)/.demo requirements/$(STACK)-test.txt requirements/tools.txt requirements/unsupported.txt
	$(INSTALL) -r requirements/$(STACK)-test.txt
	$(INSTALL) --no-deps --upgrade --target $(VENV)/unsupported -r requirements/unsupported.txt
	touch $@
