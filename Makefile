PYTHON ?= python3
OUT ?= out
BIN := .venv/bin
INSTALLED := .venv/installed
SOURCES := pyproject.toml setup.py CMakeLists.txt $(shell find csrc -type f)

.PHONY: demo test lint bench gpu-wheels gpu-check

demo: $(INSTALLED)
	$(BIN)/dualkern sample --out $(OUT)/demo.png --overwrite

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/pytest benchmarks --benchmark-columns=median,iqr --benchmark-time-unit=us

# Run with a network, then carry build/gpu-wheels to a GPU machine that has torch and NumPy.
gpu-wheels:
	rm -rf build/gpu-wheels
	$(PYTHON) -m pip download --quiet --dest build/gpu-wheels --only-binary :all: \
		--python-version 3.12 --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
		diffusers tqdm matplotlib pybind11 setuptools pytest pytest-xdist hypothesis
	rm build/gpu-wheels/numpy-*

gpu-check:
	$(PYTHON) scripts/gpu_check.py --out $(OUT) $(STAGES)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(INSTALLED): $(SOURCES) | $(BIN)/pip
	$(BIN)/pip install --editable '.[dev]'
	touch $@
