# `make demo` and `make test` each do all set-up first.
UV := $(or $(shell command -v uv),.tools/bin/uv)
# TensorFlow Federated installs only on Linux x86-64. Elsewhere, the portable stack is the default.
ENV := $(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),.venv,.venv-portable)
BIN := $(ENV)/bin
NUMERICAL := tests/tff_wide tests/test_extending.py tests/analysis/theory tests/analysis/runs/test_infinite_width.py \
  tests/analysis/handover tests/analysis/runs/test_privacy.py tests/tasks tests/release/test_format_1.py tests/test_stacks.py

.PHONY: demo test test-slow test-portable test-wheel check setup benchmark lock

demo: setup
	$(BIN)/tff-wide demo --minutes=10

test: setup
	$(BIN)/pytest -n 2 --dist=worksteal -m "not slow"

test-slow: setup
	$(BIN)/pytest -n 2 -m slow

# The numerical tests on the portable stack, and each stack's run folders on the other.
test-portable: .venv/installed .venv-portable/installed
	REFERENCE_PYTHON=$(CURDIR)/.venv/bin/python .venv-portable/bin/pytest -n 2 --dist=worksteal $(NUMERICAL)

# What users get: the wheel, by plain pip with no lock, outside the checkout.
test-wheel: | $(UV)
	set -e; scratch=$$(mktemp -d); trap 'rm -rf "$$scratch"' EXIT; \
	$(UV) build --quiet --wheel --out-dir "$$scratch"; \
	for python in 3.11 3.12 3.13; do \
	  $(UV) venv --quiet --seed --clear --python $$python "$$scratch/env"; \
	  cd "$$scratch"; \
	  env/bin/pip install --quiet --no-compile *.whl; \
	  env/bin/tff-wide train --rounds=1 --output_dir=runs/$$python; \
	  cd "$(CURDIR)"; \
	done

check: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# TORCH and JAX name a Python that has each, and add their loops.
benchmark: setup
	$(BIN)/python -m benchmarks.compare $(if $(TORCH),--torch_python=$(TORCH)) $(if $(JAX),--jax_python=$(JAX))
	$(BIN)/python -m benchmarks.kernels

setup: $(ENV)/installed

# pip's --target needs no python3-venv and touches nothing outside this folder.
.tools/bin/uv:
	python3 -m pip install --quiet --target .tools uv || \
	  { python3 -m venv .tools && .tools/bin/pip install --quiet uv; } || \
	  { echo "Set-up needs uv, or a python3 with pip or venv to install it." >&2; exit 1; }

# The lock is complete, and --no-deps lets its jaxlib stand in for the one that TFF pins.
.venv/installed: requirements.lock pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python 3.11 .venv
	$(UV) pip install --quiet --python .venv --no-deps --compile-bytecode -r requirements.lock -e .
	touch $@

.venv-portable/installed: requirements-portable.lock pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python 3.12 .venv-portable
	$(UV) pip install --quiet --python .venv-portable --compile-bytecode -r requirements-portable.lock -e .
	touch $@

COMPILE = $(UV) pip compile --quiet pyproject.toml --extra dask --extra onnx --group dev --no-header --no-annotate
lock: | $(UV)
	$(COMPILE) --python-version 3.11 --extra tff --overrides overrides.txt --output-file requirements.lock
	$(COMPILE) --python-version 3.12 --output-file requirements-portable.lock
