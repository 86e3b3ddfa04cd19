# Every target sets up what it needs. Choose the interpreter with `make PYTHON=python3.12 ...`.
PYTHON ?= python3
VERSION := $(shell $(PYTHON) -c 'import sys; v = sys.version_info; print("%d.%d" % v[:2] if v >= (3, 11) else "")')
READY := .ready-$(VERSION)
ifeq ($(VERSION),)
$(error $(PYTHON) is missing or older than 3.11; name another, as in make PYTHON=python3.12)
endif
KERNELS := src/specrace/backends/gpu/kernels
CXX_FILES := $(wildcard csrc/*.* csrc/*/*.*) $(KERNELS)/batch.h
NATIVE := pyproject.toml CMakeLists.txt $(CXX_FILES)

MAKEFLAGS += --no-print-directory

.PHONY: demo gpu-check test test-long test-gpu lint sanitize check-clang check-arm check-packages clean

demo: .venv-demo/$(READY)
	.venv-demo/bin/specrace generate --temperature 0 --max-tokens 200 --show-drafts \
	  "Write a Python function that checks whether a number is prime, and explain it."

# A GPU's bits and speed. ARGS=--help lists the options. Nothing is installed if PYTHON has all that it needs.
HAS_GPU_EXTRA := import importlib.util as u, gguf, pytest, specrace.engine.api, specrace.backends.gpu.gpu_loader; \
  assert u.find_spec("pyopencl") or u.find_spec("cuda.bindings")
ifneq ($(filter gpu-check,$(MAKECMDGOALS)),)
GPU_VENV := $(shell $(PYTHON) -c '$(HAS_GPU_EXTRA)' 2>/dev/null || echo .venv-gpu)
endif

gpu-check: $(GPU_VENV:%=%/$(READY))
	PYTHONPATH="benchmarks:tests$${PYTHONPATH:+:$$PYTHONPATH}" $(or $(GPU_VENV:%=%/bin/python),$(PYTHON)) -m gpu_check $(ARGS)

# Two processes. Spinning threads of torch would starve the other one.
PYTEST := OMP_NUM_THREADS=1 .venv/bin/pytest -q -n 2 --dist loadfile
# These are statistical sweeps, clusters of processes, compilation and larger models.
LONG_TESTS := $(addprefix tests/, speculation/test_distribution.py speculation/heads/test_engine_with_heads.py \
  analysis/test_audit.py entrypoints/batch/test_ray.py entrypoints/server/test_load.py entrypoints/server/test_retrieval.py \
  backends/native/test_transformers_real.py structured/test_text_forms.py structured/test_thinking_budget.py \
  $(addprefix backends/transformers/, test_families.py test_gpu_path.py test_real_pairs.py test_tensor_parallel.py))
GPU_TESTS := tests/backends/gpu tests/test_gpu_check.py

test: .venv/$(READY)
	$(PYTEST) $(addprefix --ignore=,$(LONG_TESTS) $(GPU_TESTS))

test-long: .venv/$(READY)
	$(PYTEST) $(LONG_TESTS)

# On Debian, these need pocl-opencl-icd, oclgrind and clang. SPECRACE_TEST_DEVICE=cuda:0 runs most on that GPU instead.
test-gpu: .venv/$(READY)
	$(PYTEST) $(GPU_TESTS)

lint: .venv/$(READY)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/clang-format --dry-run --Werror $(CXX_FILES) $(wildcard $(KERNELS)/* tests/support/simulated_cuda/*.cpp tests/support/simulated_cuda/*.h) \
	  tests/backends/native/digest.cpp
	.venv/bin/mypy
	.venv/bin/lint-imports --no-logo --no-cache

# The native tests under AddressSanitizer and UndefinedBehaviorSanitizer. Needs Linux and GCC.
# A fork beside a busy thread may inherit a held lock of the sanitizer's own allocator, so only `make test` tries that.
sanitize: .venv-sanitize/$(READY)
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 .venv-sanitize/bin/pytest -q --capture=sys \
	  --deselect 'tests/backends/native/test_thread_pool.py::test_a_forked_child_can_score_and_exit[beside a busy engine]' \
	  --ignore-glob='*/test_transformers*' tests/backends/native tests/models tests/checkpoints/gguf_files/test_weights.py \
	  tests/test_known_bits.py tests/engine/test_same_text.py tests/speculation/heads/test_references.py

# The same bits from another compiler, and from the Arm kernels. These need cmake, and on Debian the packages
# clang, libc++-dev and libc++abi-dev, or g++-aarch64-linux-gnu and qemu-user.
DIGEST := cmake -S . -DCMAKE_BUILD_TYPE=Release -DSPECRACE_PYTHON=OFF -DSPECRACE_DIGEST=ON

check-clang:
	$(DIGEST) -B build/clang -DCMAKE_CXX_COMPILER=clang++ -DCMAKE_CXX_FLAGS=-stdlib=libc++
	cmake --build build/clang --parallel 2
	build/clang/digest

check-arm:
	$(DIGEST) -B build/arm -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
	cmake --build build/arm --parallel 2
	qemu-aarch64 -L /usr/aarch64-linux-gnu build/arm/digest

# An sdist, a wheel built from it, and that wheel at work without torch or transformers.
check-packages:
	rm -rf dist build/packages
	$(PYTHON) -m venv build/packages
	build/packages/bin/pip install -q build pytest
	build/packages/bin/python -m build
	build/packages/bin/pip install -q dist/*.whl
	build/packages/bin/pytest -q tests/test_known_bits.py
	build/packages/bin/specrace --version

clean:
	rm -rf .venv .venv-demo .venv-gpu .venv-sanitize build dist

.venv-demo/$(READY): $(NATIVE)
	$(PYTHON) -m venv $(if $(wildcard $@),,--clear) $(@D)
	@echo "Installing specrace and compiling its kernels; this takes a minute or two."
	$(@D)/bin/pip install -q -e .
	touch $@

.venv-gpu/$(READY): $(NATIVE)
	$(PYTHON) -m venv $(if $(wildcard $@),,--clear) $(@D)
	@echo "Installing specrace with the gpu extra and compiling its kernels; this takes a minute or two."
	$(@D)/bin/pip install -q -e ".[gpu]" pytest
	touch $@

.venv/$(READY): $(NATIVE) requirements-test.txt
	$(PYTHON) -m venv $(if $(wildcard $@),,--clear) $(@D)
	$(@D)/bin/pip install -q -r requirements-test.txt -e .
	touch $@

.venv-sanitize/$(READY): $(NATIVE) requirements-test.txt
	$(PYTHON) -m venv $(if $(wildcard $@),,--clear) $(@D)
	CXX=g++ CMAKE_ARGS=-DSPECRACE_SANITIZE=ON $(@D)/bin/pip install -q -c requirements-test.txt -e . pytest scipy hypothesis
	touch $@
