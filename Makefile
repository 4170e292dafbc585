# STACK picks the versions: new, mid, old or oldest. ARGS goes to the demo, to pytest or to the benchmarks.
STACK ?= new
PYTHON ?= python3
VENV := .venv-$(STACK)
BIN := $(VENV)/bin
PINS := requirements/$(STACK).txt
# EasyAnimate is no package, so it runs only if EASYANIMATE names a checkout.
PROGRAMS ?= $(filter-out $(if $(EASYANIMATE),,easyanimate),$(basename $(notdir $(wildcard requirements/programs/*.txt))))
# Most of the installed modules are never imported, so Python compiles each on first use, and keeps the result.
INSTALL := $(BIN)/pip install -qq --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-device lint bench chaos matrix sweep programs program test-nvme wheels venv
.PHONY: test-gpu test-gpu-quick test-gpu-more gpu-packages

demo: $(VENV)/.demo
	$(BIN)/python -m ds_peft_patch demo $(ARGS)

test: venv
	$(BIN)/python -m pytest $(ARGS)

# The stand-in is compiled on its first import, with the venv's ninja.
STANDIN := PATH=$(CURDIR)/$(BIN):$$PATH TORCH_EXTENSIONS_DIR=$(CURDIR)/$(VENV)/torch_extensions PYTHONPATH=$(CURDIR)/tests

test-device: venv
	$(STANDIN) $(BIN)/python -m pytest -p standin -m "(zero3 or standin) and not cpu" $(ARGS)

lint: venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: venv
	$(BIN)/python -m benchmarks $(ARGS)

chaos: venv
	CHAOS_SEEDS=0-499 $(BIN)/python -m pytest tests/ranks/test_chaos.py tests/test_harmless.py $(ARGS)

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

# These use $(PYTHON) with the torch that it has. DEVICE=standin rehearses them on a machine without a GPU.
GPU_PATH := $(CURDIR)/.gpu$(if $(filter standin,$(DEVICE)),:$(CURDIR)/tests:$(CURDIR)/tests/standin/everywhere)
ON_GPU := PYTHONPATH=$(GPU_PATH) $(PYTHON) -m
TO_GPU := $(PYTHON) -m pip install -qq --no-deps --upgrade --target .gpu
WORKERS ?= $(shell echo $$(( ($$(nproc) + 3) / 4 )))

test-gpu: test-gpu-quick test-gpu-more

test-gpu-quick: gpu-packages
	$(ON_GPU) pytest --zero3-gpu -n $(WORKERS) tests/test_quick.py $(ARGS)
	$(ON_GPU) benchmarks --gpu --jobs step --dtype bfloat16 --layers 8 --repeats 3

test-gpu-more: gpu-packages
	$(ON_GPU) pytest --zero3-gpu -n $(WORKERS) -m gpu $(ARGS)

gpu-packages:
	$(TO_GPU) $(if $(wildcard wheels),--no-index --find-links wheels) -r requirements/gpu.txt
	$(TO_GPU) --no-index --no-build-isolation .

# For a machine with no network, which has Linux on x86-64 and Python $(FOR_PYTHON). DeepSpeed publishes only its source.
FOR_PYTHON ?= 3.12

wheels:
	rm -rf wheels
	DS_BUILD_OPS=0 $(PYTHON) -m pip wheel -qq --no-deps --wheel-dir wheels $$(grep ^deepspeed requirements/gpu.txt)
	$(PYTHON) -m pip download -qq --no-deps --only-binary :all: --find-links wheels --dest wheels -r requirements/gpu.txt \
	  --python-version $(FOR_PYTHON) --platform manylinux2014_x86_64 --platform manylinux_2_28_x86_64

venv: $(VENV)/.test

# torch goes first, as DeepSpeed's build looks for it. What is in a .bare file would bring packages that need CUDA.
BARE := $(wildcard $(PINS:.txt=.bare))
$(VENV)/.demo: setup.cfg setup.py $(PINS) $(BARE)
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) $$(head -n 1 $(PINS))
	$(INSTALL) -r $(PINS) -e .
	$(if $(BARE),$(INSTALL) --no-deps -r $(BARE))
	touch $@

$(VENV)/.test: $(VENV)/.demo requirements/$(STACK)-test.txt requirements/tools.txt requirements/unsupported.txt
	$(INSTALL) -r requirements/$(STACK)-test.txt
	$(INSTALL) --no-deps --upgrade --target $(VENV)/unsupported -r requirements/unsupported.txt
	touch $@
