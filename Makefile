# STACK=old uses the oldest supported versions. ARGS goes to the demo, to pytest or to the benchmarks.
STACK ?= new
PYTHON ?= python3
VENV := .venv-$(STACK)
BIN := $(VENV)/bin

.PHONY: demo test lint bench venv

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

venv: $(VENV)/.test

# torch goes first, as DeepSpeed's build looks for it.
$(VENV)/.demo: setup.cfg setup.py requirements/$(STACK).txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -qq torch==2.13.0
	$(BIN)/pip install -qq -r requirements/$(STACK).txt -e .
	touch $@

$(VENV)/.test: $(VENV)/.demo requirements/$(STACK)-test.txt requirements/tools.txt
	$(BIN)/pip install -qq -r requirements/$(STACK)-test.txt
	touch $@
