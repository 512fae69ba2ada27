PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test

demo: .venv/demo.installed
	$(BIN)/python examples/plot_quickstart.py

test: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n 2

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp for each set of extras.
.venv/demo.installed: EXTRAS = pandas
.venv/%.installed: setup.cfg constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -c constraints.txt -e ".[$(or $(EXTRAS),$*)]"
	touch $@
