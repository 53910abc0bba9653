# Each target sets up what it needs in $(VENV). It takes Python, make and a C++20 compiler.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
ARGS ?=
# A file's tests stay in one process, as they share builds. Reordering would put the slowest last.
WORKERS ?= 2
PYTEST_WORKERS = -n $(WORKERS) --dist loadfile --no-loadscope-reorder

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
CPP_FILES = $(shell find csrc torch_sparsegrad/include tests examples benchmarks -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
NATIVE := $(MAKE) -s -j$(shell getconf _NPROCESSORS_ONLN) -f tests/native/build.mk PYTHON=$(BIN)/python

.PHONY: example daily test test-slow bench build lint format sanitize fuzz test-cuda-build \
	cuda-wheel test-oldest-headers test-torch-versions test-install docs clean

example: build $(VENV)/.examples
	$(BIN)/python -m torch_sparsegrad train $(ARGS)

daily: build $(VENV)/.examples
	$(BIN)/python examples/train_daily.py $(ARGS)

# A spinning OpenMP thread would take the other worker's core.
test: build $(VENV)/.examples $(VENV)/.test
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest $(PYTEST_WORKERS) $(ARGS)

test-slow: build $(VENV)/.examples $(VENV)/.test
	$(BIN)/python -m pytest -m slow $(ARGS)

bench: build $(VENV)/.examples $(VENV)/.bench
	$(BIN)/python benchmarks/run.py $(ARGS)

build: $(VENV)/.torch
	@echo "Building the kernels, which takes three to six minutes the first time"
	@mkdir -p build
	@$(BIN)/python setup.py build_ext --inplace >build/build.log 2>&1 || { cat build/build.log; false; }
	@grep 'CPU alone' build/build.log || true

lint: $(VENV)/.examples $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/mypy
	$(NATIVE) BACKEND=cpu tidy
	$(NATIVE) BACKEND=cuda tidy

format: $(VENV)/.lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP_FILES)

# The fuzzer's cases, the tests and CALLS generated calls, under ASan and UBSan. Then the C++ server
# under ThreadSanitizer.
CALLS ?= 100000
sanitize: $(VENV)/.examples $(VENV)/.test
	$(NATIVE) build/native/cpu-address/library.so build/native/cpu-address/decoders
	build/native/cpu-address/decoders tests/native/fuzz_cases/*
	$(BIN)/python tests/native_builds.py -m pytest $(ARGS)
	$(BIN)/python tests/native_builds.py tests/generated_calls.py --soak $(CALLS)
	$(NATIVE) SANITIZE=thread
	SERVER_LIBRARY=$(CURDIR)/build/native/cpu-thread/library.so $(BIN)/python -m pytest tests/serving/test_cpp_server.py

# Needs clang with libFuzzer.
SECONDS ?= 600
fuzz: $(VENV)/.torch
	$(NATIVE) CXX=clang++ SANITIZE=fuzzer build/native/cpu-fuzzer/decoders
	mkdir -p build/fuzz
	build/native/cpu-fuzzer/decoders -max_total_time=$(SECONDS) -max_len=512 -timeout=10 \
		-artifact_prefix=build/ build/fuzz tests/native/fuzz_cases

# These make environments of their own, of some gigabytes each, in build/envs.
cuda-wheel:
	PYTHON=$(PYTHON) tools/build_cuda_wheel.sh

test-cuda-build: build cuda-wheel
	PYTHON=$(BIN)/python tools/check_cuda_build.sh

test-oldest-headers:
	PYTHON=$(PYTHON) tools/check_oldest_headers.sh

test-torch-versions: $(VENV)/.torch
	PYTHON=$(BIN)/python tools/check_torch_versions.sh

test-install: $(VENV)/.test
	PYTHON=$(BIN)/python tools/check_install.sh

docs: build
	$(BIN)/python tools/api_reference.py > docs/api.md

clean:
	rm -rf build dist torch_sparsegrad/*.so

# The .pth file makes the package importable from the source folder.
$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet '$(TORCH)' 'setuptools>=77' ninja numpy
	echo '$(CURDIR)' > "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/torch_sparsegrad.pth"
	touch $@

$(VENV)/.%: requirements/%.txt $(VENV)/.torch
	$(BIN)/python -m pip install --quiet -r $<
	touch $@

$(VENV)/.bench: requirements/bench.txt $(VENV)/.torch
	$(BIN)/python -m pip install --quiet -r $<
	$(BIN)/python -m pip install --quiet --no-deps torchrec==1.8.0
	touch $@
