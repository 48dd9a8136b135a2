PYTHON ?= python3
BIN := .venv/bin
BUILT := .venv/built

.PHONY: demo test test-slow test-engines test-gpu test-arm test-windows test-install fuzz lint

demo: $(BUILT)
	$(BIN)/kvdelta demo

QUICK := not (engine or real_model or slow)

test: $(BUILT)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m "$(QUICK)"

# Many of these wait for servers, so even two cores keep three processes busy.
test-slow: $(BUILT)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder -m "not ($(QUICK))"

test-engines:
	PYTHON=$(PYTHON) .ci/engines servers vllm vllm-current
	OMP_NUM_THREADS=1 PYTHONPATH=build/vllm-current VLLM_TARGET_DEVICE=cpu \
	  build/vllm/bin/pytest tests/engines/vllm/test_scheduler.py
	PATH="$$PATH:$(CURDIR)/build/servers/bin" KVDELTA_TEST_SERVERS=required \
	  build/vllm/bin/pytest --numprocesses 2 --dist worksteal tests/engines/vllm/test_vllm.py

test-gpu: $(BUILT)
	@$(BIN)/python -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else \
	  f'There is no GPU that torch {torch.__version__} can use. Run this on a CUDA machine, with a CUDA build of torch.')"
	TRITON_INTERPRET=0 $(BIN)/pytest tests/kernels/test_triton*.py

test-arm: $(BUILT)
	tests/arm/run

test-windows: $(BUILT)
	tests/windows/run

test-install: $(BUILT)
	tests/install

fuzz: $(BUILT)
	fuzz/run $(FUZZ)

lint: $(BUILT)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BUILT): pyproject.toml constraints.txt CMakeLists.txt $(wildcard csrc/* csrc/fast/*)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch scikit-build-core nanobind cmake ninja
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pip install --quiet --constraint constraints.txt --no-build-isolation --editable ".[dev]"
	touch $@
