PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint bench

demo: $(VENV)/.base
	$(BIN)/zoo demo

test: $(VENV)/.test
	$(BIN)/pytest -q -n 2 --dist loadfile

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# xLearn is built from source, which takes cmake and a C++ compiler.
bench: $(VENV)/.bench
	$(BIN)/python -m tests.benchmarks $(if $(QUICK),--quick) $(JOBS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# .base, .test and .bench mark the installs that have been made.
$(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e '.$(if $(filter base,$*),,[$*])'
	touch $@
