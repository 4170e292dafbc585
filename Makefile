# STACK=old uses the oldest supported versions. ARGS goes to the demo, to pytest or to the benchmarks.
STACK ?= new
PYTHON ?= python3
VENV := .venv-$(STACK)
BIN := $(VENV)/bin
# Most of the installed modules are never imported, so Python compiles each on first use, and keeps the result.
INSTALL := $(BIN)/pip install -qq --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench chaos venv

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

venv: $(VENV)/.test

# torch goes first, as DeepSpeed's build looks for it.
$(VENV)/.demo: setup.cfg setup.py requirements/$(STACK).txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) $$(head -n 1 requirements/$(STACK).txt)
	$(INSTALL) -r requirements/$(STACK).txt -e .
	touch $@

$(VENV)/.test: $(VENV)/.demo requirements/$(STACK)-test.txt requirements/tools.txt requirements/unsupported.txt
	$(INSTALL) -r requirements/$(STACK)-test.txt
	$(INSTALL) --no-deps --upgrade --target $(VENV)/unsupported -r requirements/unsupported.txt
	touch $@
