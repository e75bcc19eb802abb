# Each target installs what it needs into .venv, at the versions in constraints.txt. PYTHON must be 3.11 or newer.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install -q --python $(BIN)/python -c constraints.txt
# The editable install and the wheel share this folder, so that each kernel is compiled once.
BUILD_DIR := -C build-dir=build/kernels
KERNEL_SOURCES := CMakeLists.txt sdjax/ops/cpu/csrc/CMakeLists.txt $(wildcard sdjax/ops/cpu/csrc/*.cc sdjax/ops/cpu/csrc/*.h)
PYTEST := $(BIN)/pytest -q -n 2 --dist loadgroup
CUDA := $(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda)
# With no GPU, the tests still compile for one. They use CUDA 13, whose libraries come with torch.
TEST_CUDA := $(or $(CUDA),$(if $(filter Linux,$(shell uname)),cuda13))
TARGET := HuggingFaceTB/SmolLM2-1.7B-Instruct
DRAFT := HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: arm demo docs install test test-all test-quick test-newest lint wheel lock
.NOTPARALLEL:

demo: install
	$(BIN)/sdjax bench $(TARGET) --speculative-config '{"model": "$(DRAFT)", "num_speculative_tokens": 4}' \
		--limit 3 --max-tokens 64 --max-model-len 2048 --max-num-seqs 1 --show-text

install: .venv/installed .venv/installed-sdjax

test: .venv/installed-test install
	$(PYTEST) -m 'not full and not matrix'

test-all: .venv/installed-test install $(if $(shell command -v aarch64-linux-gnu-g++),arm)
	$(PYTEST) -m 'not full'
	SDJAX_TEST_XLA_DEFAULTS=1 $(PYTEST) -m full

test-quick: .venv/installed-test install
	$(PYTEST) -m 'quick and not download and not matrix'

test-newest: wheel
	.ci/newest dist/sdjax-*.whl 3.12 3.13

# The kernels for Arm, which the tests run under qemu. It needs cmake and aarch64-linux-gnu-g++.
arm: .venv/installed
	cmake --log-level=WARNING -S tests/support/arm -B build/arm -D Python_EXECUTABLE=$(abspath $(BIN)/python)
	cmake --build build/arm -j 2

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-docs
	rm -rf build/pages && mkdir -p build/pages
	tar cf - *.md LICENSE docs/*.md docs/*.png benchmarks/*.md notebooks/*.ipynb | tar xf - -C build/pages
	PATH="$(abspath $(BIN)):$$PATH" zensical build --clean --strict

wheel: | $(BIN)/uv
	rm -f dist/sdjax-*.whl
	$(BIN)/uv build -q --wheel --python $(BIN)/python $(BUILD_DIR)

# Versions that still fit pyproject.toml stay. UPGRADE=--upgrade, or UPGRADE='-P name', moves them.
lock: | $(BIN)/uv
	$(BIN)/uv pip compile -q pyproject.toml --all-extras --universal --python $(BIN)/python --python-version 3.11 \
		--no-annotate --custom-compile-command 'make lock' -o constraints.txt $(UPGRADE)

$(BIN)/python:
	$(PYTHON) -m venv .venv

$(BIN)/uv: | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt uv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --compile-bytecode -r pyproject.toml $(if $(CUDA),--extra cuda)
	touch $@

.venv/installed-docs: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) -r pyproject.toml --extra docs
	touch $@

.venv/installed-sdjax: pyproject.toml sdjax/__init__.py $(KERNEL_SOURCES) | $(BIN)/uv
	@echo "Building the CPU kernels. The first time, it takes about two minutes on two cores."
	$(INSTALL) --no-deps --reinstall-package sdjax -e . $(BUILD_DIR)
	touch $@

# torch comes through pip, whose settings may name a build without CUDA. uv then keeps it.
# The speculators package pins other releases of what sdjax needs, so it comes without its dependencies.
.venv/installed-test: pyproject.toml constraints.txt | $(BIN)/uv
	$(BIN)/pip install -q --no-deps --no-compile -c constraints.txt torch
	$(INSTALL) --no-deps speculators==0.9.0 hs-connectors==0.9.0
	$(INSTALL) --compile-bytecode -r pyproject.toml --extra test $(if $(TEST_CUDA),--extra $(TEST_CUDA))
ifeq ($(TEST_CUDA),cuda13) # JAX's plugin would print a traceback at every start, since it finds no driver.
	echo 'import os; os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")' > "$$(echo .venv/lib/*/site-packages)/no-gpu.pth"
endif
	touch .venv/installed $@
