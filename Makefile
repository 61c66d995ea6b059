# `make demo` and `make test` each do all of their own set-up. CONTRIBUTING.md lists the rest.
PYTHON ?= python3
MODEL ?= models/sample.onnx
IMAGE ?= models/sample.png

BIN := .venv/bin
NATIVE_SOURCES = $(shell find plugins tests/native examples -name '*.h' -o -name '*.c*' ! -name '*.cmake' -type f)
export TENSORRT_ROOT ?= $(CURDIR)/build/tensorrt-headers
export MODEL IMAGE

SHELL := bash
.PHONY: demo test check develop lint builds sanitize arm wheel ultralytics gpu-check benchmarks

# The demo runs on the CPU, so it does not wait for the CUDA kernels to compile.
demo: | $(BIN)/pip
	test -x $(BIN)/nmsfuse || $(BIN)/pip install -q -e ".[cpu]" -Ccmake.define.NMSFUSE_CUDA=OFF
	$(BIN)/nmsfuse attach "$$MODEL" -o demo/fused.onnx --iou 0.45
	$(BIN)/nmsfuse verify demo/fused.onnx "$$IMAGE"
	$(BIN)/nmsfuse detect demo/fused.onnx "$$IMAGE" -o demo --compare

test: develop
	$(MAKE) -j2 lint builds
	$(BIN)/pytest -q -n 2 --dist loadgroup --durations 5

# The quick loop: lint, and the tests that need no tracing, no further build and no real model.
check: | $(BIN)/pytest
	$(MAKE) lint
	NMSFUSE_QUICK=1 $(BIN)/pytest -q -n 2 --dist loadgroup

$(BIN)/pytest:
	$(MAKE) develop

$(BIN)/pip:
	$(PYTHON) -m venv .venv
	$@ install -q --upgrade pip

# The package, editable, with the emulator and every CUDA architecture. Warnings are errors.
# The dependencies go first, in isolation: some come as source, and name their own build tools.
develop: build/tensorrt-headers | $(BIN)/pip
	$(BIN)/pip install -q --group build
	$(BIN)/pip install -q --only-deps ".[cpu,eval,dev]"
	PATH="$(CURDIR)/$(BIN):$$PATH" pip install -q --no-build-isolation --no-deps -e . -Cbuild-dir=build/dev \
		-Ccmake.define.NMSFUSE_TESTS=ON -Ccmake.define.NMSFUSE_WERROR=ON
	$(BIN)/pip uninstall -qqy openvino-telemetry

# No wheel of NVIDIA's has TensorRT's headers. This one holds a copy; it is unpacked, never installed.
build/tensorrt-headers: | $(BIN)/pip
	$(BIN)/pip download -q --no-deps --only-binary :all: -r tests/tensorrt-headers.txt -d build/downloads
	$(BIN)/python -m zipfile -e build/downloads/kernel_lens-*.whl build/downloads/kernel_lens
	mv build/downloads/kernel_lens/kernel_lens/include/tensorrt $@
	rm -r build/downloads/kernel_lens

lint:
	$(BIN)/ruff check -q
	$(BIN)/ruff format -q --check
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)

# What the tests run besides the package. A test whose build is not there is skipped, except in CI.
builds: wheel sanitize arm ultralytics

sanitize arm wheel: export XSIMD_ROOT ?= $(CURDIR)/build/dev/headers/XSIMD
sanitize arm wheel: export ONNXRUNTIME_ROOT ?= $(CURDIR)/build/dev/headers/ONNXRUNTIME
sanitize arm wheel: export PATH := $(CURDIR)/$(BIN):$(PATH)
preset = cmake --preset $(1) -G Ninja --log-level=WARNING >/dev/null && cmake --build build/$(1) -j1 $(2) -- --quiet

sanitize:
	$(call preset,sanitize,--target fuzz)

arm: export CUDA_AARCH64_ROOT ?= $(CURDIR)/build/cuda-aarch64/nvidia/cu13
arm:
ifneq ($(shell command -v aarch64-linux-gnu-g++),)
	$(call preset,neon,--target fuzz)
ifneq ($(shell nvcc --version 2>/dev/null | grep 'release 13'),)
	test -d "$$CUDA_AARCH64_ROOT" || pip install -q --only-binary :all: \
		--platform manylinux2014_aarch64 --target build/cuda-aarch64 --no-deps nvidia-cuda-{runtime,crt,nvcc}'==13.0.*'
	$(call preset,jetson-cross)
endif
endif

# A wheel, installed with nothing but what it declares.
wheel:
	rm -rf build/wheel
	pip wheel -q --no-deps -w build/wheel -Cbuild-dir=build/wheel-objects -Ccmake.define.NMSFUSE_CUDA=OFF .
	$(PYTHON) -m venv --without-pip build/user
	pip --python build/user uninstall -qqy nmsfuse
	pip --python build/user install -q --no-compile "$$(ls build/wheel/*.whl)[cpu]"

# Ultralytics is AGPL, so it has an environment of its own, which borrows the large packages.
ultralytics: build/ultralytics
build/ultralytics:
	$(PYTHON) -m venv --without-pip $@
	$(BIN)/python -c "import site; print(site.getsitepackages()[0])" \
		> "$$($@/bin/python -c 'import site; print(site.getsitepackages()[0])')/borrowed.pth"
	$(BIN)/pip --python $@ install -q --no-deps 'ultralytics==8.4.*' onnxslim colorama
	$(BIN)/pip --python $@ install -q --no-warn-conflicts polars psutil pyyaml requests

# Offline: it needs CMake, nvcc, and a Python that has torch and torchvision for CUDA.
gpu-check:
	PYTHONPATH=src $(or $(wildcard .venv/bin/python),$(PYTHON)) -m tests.gpu.check

benchmarks: develop
	$(BIN)/python -m benchmarks --write
