# Every target does its own set-up, in .venv.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check --quiet
# Files run in their own order, so that the long one with the fresh installs begins early.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
NATIVE := $(shell find native -type f)
PROMPT ?= Why is the sky blue?
export PROMPT

.PHONY: run chat serve test test-quick test-clients test-peer test-sanitized test-arm test-vision
.PHONY: test-published test-sweep test-gpu test-shapes lint format docs wheel clean

run: .venv/.package  ## Stream an answer: make run PROMPT="Name three rivers"
	@$(BIN)/inferry run -- "$$PROMPT"

chat: .venv/.package  ## Chat in the terminal
	@$(BIN)/inferry run

serve: .venv/.package  ## Serve on http://127.0.0.1:8642
	@$(BIN)/inferry serve

test: .venv/.package .venv/.group-test  ## All the tests
	$(PYTEST)

test-quick: .venv/.package .venv/.group-test  ## Those that need no download and no fresh install
	$(PYTEST) -m "not slow"

test-clients: .venv/.package .venv/.group-test .venv/.group-clients build/npm/.installed  ## Codex, SDKs and others
	@$(PIP) install --no-deps --group surya
	$(BIN)/pytest tests/clients/*.py

test-published: .venv/.package .venv/.group-test  ## The longer checks on published weights
	$(BIN)/pytest tests/published/*.py

test-peer: .venv/.package .venv/.group-test  ## Beside a built llama.cpp: make test-peer PEER=FOLDER
	PEER="$(PEER)" $(BIN)/pytest tests/peer/*.py

test-sanitized: .venv/.package .venv/.group-test  ## The kernels and the fuzzer, under sanitizers
	tests/support/sanitize.sh

test-arm: .venv/.package  ## The kernels under qemu: make test-arm ARM_PYTHON=PREFIX
	tests/support/arm.sh "$(ARM_PYTHON)"

test-vision: compiler  ## The vision extra, whose PyTorch must match its torchvision
	$(PYTHON) -m venv build/vision
	build/vision/bin/pip --quiet install ".[vision]" httpx onnx pytest scikit-learn
	build/vision/bin/pytest tests/vision_extra/*.py

test-sweep: .venv/.package .venv/.group-test  ## A twin of each text model of transformers
	$(BIN)/pytest --numprocesses 2 tests/sweep/*.py

test-gpu: .venv/.package .venv/.group-test  ## The torch backend, on a CUDA GPU if there is one
	tests/support/gpu.sh $(BIN)/python

test-shapes: .venv/.package .venv/.group-test  ## Train a tiny diffusion model, and check its pictures
	$(BIN)/python examples/shapes.py build/shapes

lint: .venv/.package .venv/.group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: .venv/.group-lint
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	@$(BIN)/clang-format -i $(NATIVE)

docs: .venv/.package  ## Write docs/cli.md from the commands' help
	$(BIN)/python -m tests.support.cli_reference

wheel: compiler .venv/.group-wheel  ## A wheel for this system and Python, in wheelhouse/
	rm -rf dist
	$(BIN)/python -m build
ifeq ($(shell uname),Linux)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/auditwheel repair --wheel-dir wheelhouse dist/*.whl
else
	mkdir -p wheelhouse && cp dist/*.whl wheelhouse/
endif

clean:
	rm -rf .venv build dist wheelhouse

.venv/.made:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
	  echo "Inferry needs Python 3.11 or later. Install it, or name it: make PYTHON=python3.12" >&2; \
	  exit 1; }
	@$(PYTHON) -m venv .venv || { \
	  echo "Python cannot make a virtual environment. On Debian or Ubuntu, install python3-venv." >&2; \
	  exit 1; }
	@$(PIP) install "pip>=25.1"
	@touch $@

.PRECIOUS: .venv/.group-%
.venv/.group-%: pyproject.toml .venv/.made
	@echo "Installing the $* tools" >&2
	@$(PIP) install --group $*
	@touch $@

build/npm/.installed: tests/clients/npm/package.json
	@command -v npm >/dev/null || { echo "The clients' tests need Node.js and npm." >&2; exit 1; }
	mkdir -p build/npm
	cp $< build/npm/
	npm install --prefix build/npm --no-package-lock --no-audit --no-fund --ignore-scripts
	touch $@

.PHONY: compiler
compiler: .venv/.made
	@command -v $(firstword $(CXX)) >/dev/null || command -v c++ >/dev/null || { \
	  echo "Inferry needs a C++17 compiler, and none was found. Install g++ (Debian, Ubuntu)," \
	    "gcc-c++ (Fedora) or the Xcode command line tools (macOS)." >&2; \
	  exit 1; }
	@$(BIN)/python -c 'import os, sys, sysconfig as s; sys.exit(not os.path.exists(s.get_path("include") + "/Python.h"))' || { \
	  echo "Python's C headers are missing. Install python3-dev (Debian, Ubuntu) or python3-devel (Fedora)." >&2; \
	  exit 1; }

.venv/.package: pyproject.toml CMakeLists.txt $(NATIVE) | compiler .venv/.group-build
	@echo "Installing Inferry and compiling its kernels" >&2
	@PATH="$(CURDIR)/$(BIN):$$PATH" $(PIP) install --no-build-isolation -Cbuild-dir=build/dev --editable .
	@$(BIN)/python -m compileall -q src
	@touch $@
