PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow test-full test-vllm lint

demo: .venv/installed
	$(BIN)/dsv4 demo

test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto

test-slow: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto -m "slow and not full"

# FlashInfer is only read for one of its kernels, so its own requirements stay out.
test-full: .venv/installed
	$(BIN)/pip install --quiet --editable ".[dev,witnesses]" $(PIP_ARGS)
	$(BIN)/pip install --quiet --no-deps flashinfer-python==0.7.8.post1
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto -m ""

test-vllm: .venv-vllm/installed
	OMP_NUM_THREADS=1 .venv-vllm/bin/pytest tests/vllm

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]" $(PIP_ARGS)
	touch $@

# These tests use no GPU, so vLLM gets only what it needs to import, and not its several GB of CUDA libraries.
.venv-vllm/installed: pyproject.toml tests/vllm/requirements.txt
	$(PYTHON) -m venv .venv-vllm
	.venv-vllm/bin/pip install --quiet --no-compile --editable . --requirement tests/vllm/requirements.txt $(PIP_ARGS)
	.venv-vllm/bin/pip install --quiet --no-compile --no-deps vllm==0.36.0 compressed-tensors==0.20.1 xgrammar==0.2.9
	touch $@
