PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
DEMO := build/demo/mobe.onnx

.PHONY: env demo test test-gpu lint

env: $(READY)

$(READY): pyproject.toml constraints.txt CMakeLists.txt $(shell find runtime/kernels -type f ! -name '*.pyc')
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

$(DEMO): | $(READY)
	$(BIN)/mobe-export convert --in ibm-granite/granite-3.1-1b-a400m-instruct --out $@ \
		--effort fast --force

demo: $(READY) $(DEMO)
	$(BIN)/mobe-export generate --model $(DEMO) --prompt "What is the capital of France?"

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --dist worksteal

test-gpu: $(READY)
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
	$(BIN)/pytest tests/cuda
	mkdir -p build
	$(BIN)/python benchmarks/gpu.py --out build/gpu.md

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
