PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install -q --python $(BIN)/python
PYTEST := $(BIN)/pytest -q -n auto --dist loadfile

# Without cached bytecode, each process that a test starts would spend seconds on imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-gpu test-lowest lint docs benchmark-tools

demo: .venv/.product
	$(BIN)/separa demo

# The kernels' tests run again at the vector widths that this processor would not choose.
test: .venv/.dev
	$(PYTEST)
	$(BIN)/python -c "from separa._jit.cpu_features import VECTOR_BITS as own; print(*{128, 256, 512} - {own})" \
		| xargs -n 1 -P 2 sh -c 'SEPARA_VECTOR_BITS=$$0 $(BIN)/pytest -q -m vectors'

# On the GPU or, where there is none, under Triton's interpreter.
test-gpu: .venv/.dev
	$(BIN)/python -m pip install -q -e ".[gpu]"
	$(BIN)/pytest -q tests/gpu

# The oldest releases that pyproject.toml allows, in an environment of their own.
test-lowest: .venv/.product
	$(BIN)/uv venv -q --clear --python $(BIN)/python build/lowest
	$(BIN)/uv pip install -q --python build/lowest --no-config --resolution lowest-direct \
		-e ".[dask]" --group test
	build/lowest/bin/pytest -q -n auto --dist loadfile

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.product
	$(INSTALL) --group docs
	$(BIN)/mkdocs build --strict

# scikit-learn-intelex, a peer on x86-64, has no build for Python 3.15, and its PCA does not import
# with scikit-learn 1.10. Nor does mlxtend's selector run with it.
benchmark-tools: .venv/.product
	$(INSTALL) -e ".[dask]" --group benchmarks
	$(BIN)/uv venv -q --clear --no-config --python 3.14 build/intelex
	$(BIN)/uv pip install -q --no-config --python build/intelex \
		scikit-learn-intelex "scikit-learn<1.10" pandas pyarrow
	$(INSTALL) --no-config --no-deps --target build/for-mlxtend "scikit-learn<1.10"

.venv/.product: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q uv
	$(INSTALL) -e .
	touch $@

.venv/.dev: .venv/.product
	$(INSTALL) -e ".[dask]" --group test --group lint
	touch $@
