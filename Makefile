PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The simulated device changes torch for a whole process, so it gets its own.
SIMULATED := $(BIN)/python -m pytest -q -n 2 -p tests.devices.simdevice

.PHONY: demo test integrations lint docs bench

demo: $(VENV)/.examples
	$(BIN)/python examples/ppo_cartpole.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n 2
	$(SIMULATED) tests/devices/test_*.py
	$(SIMULATED) -m hypothesis tests/core tests/ops

integrations: $(VENV)/.torchrl
	$(BIN)/python -m pytest -q tests/integrations/test_*.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.dev
	$(BIN)/sphinx-build -q -W -E docs build/docs

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(SUITES)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.examples: EXTRAS = examples
$(VENV)/.dev: EXTRAS = examples,dev,peers
$(VENV)/.integrations: EXTRAS = examples,dev,peers,integrations
$(VENV)/.examples $(VENV)/.dev $(VENV)/.integrations: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet torch==2.13.0 -e ".[$(EXTRAS)]"
	touch $@

$(VENV)/.bench: $(VENV)/.torchrl
	$(BIN)/python -m pip install --quiet torch==2.13.0 -e ".[bench]"
	touch $@

# torchrl asks for an older tensordict than the one we compare with, but the parts that we test run on both.
$(VENV)/.torchrl: $(VENV)/.integrations
	$(BIN)/python -m pip install --quiet --no-deps torchrl==0.15.0
	touch $@
