# Each target makes the virtual environment that it needs. PYTHON must be 3.11 or newer.
PYTHON ?= python3
# A release of jax for the tests, such as 0.11. By default it is the newest that this Python can have.
JAX ?=
BIN := .venv/bin
CUDA := $(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda)
# With no GPU, the tests still compile for one. They use CUDA 13, whose libraries come with torch.
TEST_CUDA := $(or $(CUDA),$(if $(filter Linux,$(shell uname)),cuda13))
TARGET := HuggingFaceTB/SmolLM2-1.7B-Instruct
DRAFT := HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: demo test test-exhaustive test-quick lint

demo: .venv/installed
	$(BIN)/sdjax bench $(TARGET) --speculative-config '{"model": "$(DRAFT)", "num_speculative_tokens": 4}' \
		--limit 3 --max-tokens 64 --max-model-len 2048 --max-num-seqs 1 --show-text

test: .venv/installed-test
	$(BIN)/pytest -q -n 2 --dist worksteal -m 'not exhaustive'

test-exhaustive: .venv/installed-test
	$(BIN)/pytest -q -n 2 --dist worksteal -m exhaustive

test-quick: .venv/installed-test
	$(BIN)/pytest -q -n 2 --dist worksteal -m 'quick and not download'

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

# The speculators package pins other releases of what sdjax needs, so it comes without its dependencies.
.venv/installed-test: .venv/installed
	$(BIN)/pip install -q -e '.[test]' $(if $(TEST_CUDA),-e '.[$(TEST_CUDA)]') $(if $(JAX),'jax==$(JAX).*')
	$(BIN)/pip install -q --no-deps speculators==0.9.0 hs-connectors==0.9.0
ifeq ($(TEST_CUDA),cuda13) # JAX's plugin would print a traceback at every start, since it finds no driver.
	echo 'import os; os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")' > "$$(echo .venv/lib/*/site-packages)/no-gpu.pth"
endif
	touch $@
