PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run test test-slow test-network lint format bench clean

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.dev $(VENV)/.peers: $(VENV)/.%: $(VENV)/.base
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@

# timm asks for torchvision, which ResNet does not need and which has no CPU build on PyPI.
$(VENV)/.timm: $(VENV)/.peers
	$(BIN)/pip install --quiet --no-deps timm
	touch $@

run: $(VENV)/.base
	$(BIN)/accel-emu matmul --chips 4

test: $(VENV)/.dev
	$(BIN)/pytest -n auto -m "not network and not slow"

test-slow: $(VENV)/.dev
	$(BIN)/pytest -n auto -m slow

# Runs SmolLM2 (270 MB) and ResNet-18 (47 MB) beside PyTorch, and installs the wheel afresh.
test-network: $(VENV)/.dev $(VENV)/.timm
	$(BIN)/pytest -m network

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/python ci/api_reference.py > docs/api.md

bench: $(VENV)/.dev $(VENV)/.timm
	$(BIN)/pytest bench -q --benchmark-columns=min,median --benchmark-name=short

clean:
	rm -rf $(VENV) build dist
