PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: run test lint bench clean

run: $(READY)
	$(BIN)/aggbench run --model resnet50 --strategy topk --strategy gossip --layout layer --layout packed

test: $(READY)
	$(BIN)/pytest -q

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/pytest -q tests/benchmarks -o addopts= --benchmark-columns=median,iqr,rounds $(ARGS)

# numba keeps compiled kernels beside the bytecode.
clean:
	find aggbench -name __pycache__ -prune -exec rm -r {} +

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@
