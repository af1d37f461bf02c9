PYTHON ?= python3
OUT ?= out
BIN := .venv/bin
INSTALLED := .venv/installed
OLDEST := build/py312
SOURCES := pyproject.toml setup.py CMakeLists.txt $(shell find csrc -type f)

.PHONY: demo test lint bench gpu-wheels gpu-check gpu-rehearsal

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

# Run with a network, then carry build/gpu-wheels to the GPU machine. It has all else that we need.
gpu-wheels:
	rm -rf build/gpu-wheels build/gpu-packages
	$(PYTHON) -m pip download --quiet --no-deps --dest build/gpu-wheels diffusers==0.44.0

gpu-check:
	$(PYTHON) scripts/gpu_check.py --out $(OUT) $(STAGES)

gpu-rehearsal: gpu-wheels $(OLDEST)/installed
	$(OLDEST)/bin/python scripts/gpu_check.py --device cpu --out $(OUT) $(STAGES)

$(OLDEST)/installed: scripts/gpu-machine.txt
	micromamba create --yes --quiet --prefix $(abspath $(OLDEST)) --channel conda-forge python=3.12 pip
	$(OLDEST)/bin/pip install --quiet --requirement $<
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(INSTALLED): $(SOURCES) | $(BIN)/pip
	$(BIN)/pip install --editable '.[dev]'
	touch $@
