# Ray, which the tests need, has no build for a newer Python than this file names.
PYTHON ?= $(or $(shell command -v python$$(cat .python-version)),python3)
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
TORCH := $(shell grep '^torch==' constraints.txt)
# Not a constraint, because a CUDA build of torch brings the Triton that it was made for.
TRITON := triton==3.9.0; sys_platform == "linux"
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
# A process for each core. Threads that spin while they wait would take the other's.
PYTEST_ON_TWO_CORES := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -q -n 2 --dist loadfile

.PHONY: demo serve test test-all test-cuda test-neuron lint bench soak

demo: .venv/.runtime
	$(BIN)/vllm-lora generate $(DEMO_MODEL) --chat --max-tokens 48 \
	  --lora sql=examples/adapters/sql \
	  --lora json=examples/adapters/json \
	  --lora route=examples/adapters/route \
	  --prompt "Show the orders that Maria Lopez placed in Berlin over 200 dollars" \
	  --prompt "I was charged 49 dollars twice for order 1042."

serve: .venv/.runtime
	$(BIN)/vllm-lora serve $(DEMO_MODEL) --enable-lora --lora-modules \
	  sql=examples/adapters/sql json=examples/adapters/json route=examples/adapters/route $(ARGS)

# The quick tests, or whatever ARGS names.
test: .venv/.dev
ifdef ARGS
	$(BIN)/pytest -q $(ARGS)
else
	$(PYTEST_ON_TWO_CORES) -m 'not slow'
endif

test-all: .venv/.dev
	$(PYTEST_ON_TWO_CORES) $(ARGS)

test-cuda: .venv/.dev
	$(BIN)/pytest -q -m cuda $(ARGS)

test-neuron: .venv/.dev
	$(BIN)/pytest -q tests_neuron $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/python -m benchmarks $(ARGS)

soak: .venv/.dev
	$(BIN)/python -m tests.soak $(ARGS)

# On Linux the default torch brings gigabytes of CUDA, so with no GPU ask for the CPU build:
# first from pip's own sources, then from PyTorch's.
.venv/.runtime: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 12) and "Python 3.12+ is needed: set PYTHON=")'
	$(PYTHON) -m venv .venv
	@if [ "$$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then \
	  echo "Installing the CPU build of torch"; \
	  $(INSTALL) --no-deps '$(TORCH)+cpu' 2>/dev/null \
	  || $(INSTALL) --no-deps --retries 1 --index-url https://download.pytorch.org/whl/cpu '$(TORCH)' \
	  || echo "No separate CPU build was found; using pip's default build of torch"; \
	fi
	$(INSTALL) --editable .
	touch $@

.venv/.dev: .venv/.runtime
	$(BIN)/python -c 'import triton' 2>/dev/null || $(INSTALL) '$(TRITON)'
	$(INSTALL) --editable '.[dev,cuda]'
	touch $@
