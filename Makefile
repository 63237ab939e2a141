PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

GPU_RESULTS ?= results/gpu

.PHONY: run test lint bench network gate gpu clean

run: $(READY)
	$(BIN)/aggbench run --model resnet50 --strategy fp16 --strategy topk --strategy qsgd \
		--strategy powersgd:rank=4 --link local --link 1gbit

test: $(READY)
	$(BIN)/pytest -q

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/pytest -q tests/benchmarks -o addopts= --benchmark-columns=median,iqr,rounds $(ARGS)

network: $(READY)
	$(BIN)/python scripts/check_network.py results/network

gate: $(READY)
	$(BIN)/python scripts/check_gate.py results/gate

# In the environment that it finds, so the command line's package is linked and not installed.
gpu:
	@$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('make gpu needs a GPU, and torch finds none')"
	@mkdir -p "$(GPU_RESULTS)" build/path && ln -sfn ../../cli build/path/aggbench_cli
	PYTHONPATH="$(CURDIR):$(CURDIR)/build/path$${PYTHONPATH:+:$$PYTHONPATH}" \
	AGGBENCH_GPU_RESULTS="$(GPU_RESULTS)" $(PYTHON) -m pytest -q -o addopts= --tb=short \
		--continue-on-collection-errors --session-timeout=450 --junitxml="$(GPU_RESULTS)/tests.xml" \
		--benchmark-json="$(GPU_RESULTS)/benchmarks.json" --benchmark-columns=median,iqr \
		tests/benchmarks/test_gpu.py tests/gpu

# numba keeps compiled kernels beside the bytecode.
clean:
	find aggbench -name __pycache__ -prune -exec rm -r {} +

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@
