# Each target makes the virtual environment that it needs. PYTHON must be 3.11 or newer.
PYTHON ?= python3
BIN := .venv/bin
CUDA := $(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda)
TARGET := HuggingFaceTB/SmolLM2-1.7B-Instruct
DRAFT := HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: demo test lint

demo: .venv/installed
	$(BIN)/sdjax bench $(TARGET) --speculative-config '{"model": "$(DRAFT)", "num_speculative_tokens": 4}' \
		--limit 3 --max-tokens 64 --max-model-len 2048 --max-num-seqs 1 --show-text

# Two runs, so that real models do not load beside workers that hold gigabytes of compiled programs.
test: .venv/installed-test
	$(BIN)/pytest -q -n 2 --dist worksteal -m 'not download'
	$(BIN)/pytest -q -n 2 --dist worksteal -m download

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e '.$(if $(CUDA),[cuda])'
	touch $@

.venv/installed-test: .venv/installed
	$(BIN)/pip install -q -e '.[test]'
	touch $@
