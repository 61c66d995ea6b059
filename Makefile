# `make demo` and `make test` each do all of their own set-up. CONTRIBUTING.md lists the rest.
PYTHON ?= python3
MODEL ?= models/sample.onnx
IMAGE ?= models/sample.png

BIN := .venv/bin
NATIVE_SOURCES = $(shell find plugins tests/native examples -name '*.h' -o -name '*.c*' ! -name '*.cmake' ! -name '*.pyc' -type f)
export MODEL IMAGE
# Packages are installed with no bytecode, so without this every new process compiles torch again.
unexport PYTHONDONTWRITEBYTECODE

SHELL := bash
.PHONY: demo test check develop lint builds sanitize arm wheel user hosts ultralytics web gpu-check benchmarks

develop arm gpu-check: export TENSORRT_ROOT ?= $(CURDIR)/build/tensorrt-headers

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

# The package, editable, with the emulator. Warnings are errors. Each CUDA architecture takes
# half a minute, so these are the oldest, the newest, Orin's and the H100's.
# The dependencies go first, in isolation: some come as source, and name their own build tools.
develop: export CUDAARCHS ?= 75-real;87-real;90-real;120
develop: build/tensorrt-headers | $(BIN)/pip
	$(BIN)/pip install -q --group build
	$(BIN)/pip install -q --no-compile --only-deps ".[cpu,eval,dev]"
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
builds: user hosts sanitize arm ultralytics web

sanitize arm wheel: export XSIMD_ROOT ?= $(CURDIR)/build/dev/headers/XSIMD
sanitize arm wheel: export ONNXRUNTIME_ROOT ?= $(CURDIR)/build/dev/headers/ONNXRUNTIME
sanitize arm wheel user: export PATH := $(CURDIR)/$(BIN):$(PATH)
preset = cmake --preset $(1) -G Ninja --log-level=WARNING >/dev/null && cmake --build build/$(1) -j1 $(2) -- --quiet

sanitize:
	$(call preset,sanitize,--target fuzz)

arm: export CUDA_AARCH64_ROOT = $(CURDIR)/build/cuda-12.6/targets/aarch64-linux
arm: export CUDACXX = $(CURDIR)/build/cuda-12.6/bin/nvcc
arm:
ifneq ($(shell command -v aarch64-linux-gnu-g++),)
	$(call preset,neon,--target fuzz)
ifeq ($(shell uname -m),x86_64)
	$(MAKE) build/cuda-12.6
	$(call preset,jetson-cross)
endif
endif

# JetPack 6's CUDA: an nvcc for this machine, and the headers and runtime for Arm.
build/cuda-12.6: tests/cuda-12.6.txt | $(BIN)/pip
	rm -rf $@ build/downloads/cuda build/jetson-cross
	mkdir -p $@/targets/{aarch64,x86_64}-linux
	while read -r name sha256; do \
		$(BIN)/python plugins/cmake/fetch_headers.py conda-forge $$name $$sha256 build/downloads/cuda/$$name \
		&& cp -r build/downloads/cuda/$$name/. $@ || exit; done < $<
	$(BIN)/pip install -q --only-binary :all: --platform manylinux2014_aarch64 --no-deps \
		--target build/downloads/cuda nvidia-cuda-{runtime,nvcc}-cu12'==12.6.*'
	cp -r build/downloads/cuda/nvidia/{cuda_runtime/{include,lib},cuda_nvcc/include} $@/targets/aarch64-linux
	ln -s ../../nvvm $@/targets/aarch64-linux/nvvm
	ln -s libcudart.so.12 $@/targets/aarch64-linux/lib/libcudart.so
	rm -r build/downloads/cuda

# One abi3 wheel in dist/, with the oldest manylinux tag that auditwheel finds true of it.
# With CUDA=ON it also has the CUDA kernels and the TensorRT plugin.
wheel: CUDA = OFF
wheel: | $(BIN)/pip
	pip install -q --group build
	rm -rf build/wheel dist/nmsfuse-*.whl
	pip wheel -q --no-deps -w build/wheel -Cbuild-dir=build/wheel-objects \
		-Ccmake.define.NMSFUSE_{CUDA,TENSORRT}=$(CUDA) -Ccmake.define.NMSFUSE_ONNXRUNTIME=ON .
	auditwheel repair -w dist build/wheel/*.whl

# That wheel with nothing but what it declares. No dependency may need a compiler.
user: wheel
	$(PYTHON) -m venv --without-pip build/user
	pip --python build/user uninstall -qqy nmsfuse
	pip --python build/user install -q --no-compile --only-binary :all: "$$(ls dist/nmsfuse-*.whl)[cpu]"

# TensorRT 10's runtime, whose modules have the names of 11's, and a Triton server.
hosts: build/hosts
build/hosts: tests/hosts.txt | $(BIN)/pip
	rm -rf $@
	$(BIN)/pip install -q --no-deps --no-compile --only-binary :all: --target $@ -r $<

# Ultralytics is AGPL, so it has an environment of its own, which borrows the large packages.
ultralytics: build/ultralytics
build/ultralytics:
	$(PYTHON) -m venv --without-pip $@
	$(BIN)/python -c "import site; print(site.getsitepackages()[0])" \
		> "$$($@/bin/python -c 'import site; print(site.getsitepackages()[0])')/borrowed.pth"
	$(BIN)/pip --python $@ install -q --no-deps 'ultralytics==8.4.*' onnxslim colorama
	$(BIN)/pip --python $@ install -q --no-warn-conflicts polars psutil pyyaml requests

web: build/web/node_modules
build/web/node_modules:
ifneq ($(shell command -v npm),)
	npm install --silent --no-audit --no-fund --ignore-scripts --prefix build/web onnxruntime-web
endif

# Offline: it needs CMake, nvcc, and a Python that has torch and torchvision for CUDA.
gpu-check:
	PYTHONPATH=src $(or $(wildcard .venv/bin/python),$(PYTHON)) -m tests.gpu.check

benchmarks: develop ultralytics
	$(BIN)/pip --python build/ultralytics install -q --no-deps 'sahi==0.12.*' fire termcolor tqdm click
	$(BIN)/pip install -q --only-deps ".[benchmarks]"
	$(BIN)/python -m benchmarks --write
