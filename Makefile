# `make demo` and `make test` each do all set-up first.
UV := $(or $(shell command -v uv),.tools/bin/uv)
BIN := .venv/bin

.PHONY: demo test check setup benchmark lock platform

demo: setup
	$(BIN)/tff-wide demo

test: setup
	$(BIN)/pytest -n 2

check: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# TORCH=/path/to/python adds the PyTorch loop, from an environment of its own.
benchmark: setup
	$(BIN)/python -m benchmarks.compare $(if $(TORCH),--torch_python=$(TORCH))
	$(BIN)/python -m benchmarks.kernels

setup: .venv/installed

platform:
	@[ "$$(uname -sm)" = "Linux x86_64" ] || { \
	  echo "tff-wide supports Linux on x86-64 with Python 3.11, as TensorFlow Federated limits it; this is $$(uname -sm)." >&2; exit 1; }

# pip's --target needs no python3-venv and touches nothing outside this folder.
.tools/bin/uv: | platform
	python3 -m pip install --quiet --target .tools uv || \
	  { python3 -m venv .tools && .tools/bin/pip install --quiet uv; } || \
	  { echo "Set-up needs uv, or a python3 with pip or venv to install it." >&2; exit 1; }

# The lock is complete, and --no-deps lets its jaxlib stand in for the one that TFF pins.
.venv/installed: requirements.lock pyproject.toml | platform $(UV)
	$(UV) venv --quiet --allow-existing --python 3.11 .venv
	$(UV) pip install --quiet --python .venv --no-deps --compile-bytecode -r requirements.lock -e .
	touch $@

lock: | $(UV)
	$(UV) pip compile --quiet pyproject.toml --extra dask --group dev --overrides overrides.txt \
	  --python-version 3.11 --no-header --no-annotate --output-file requirements.lock
