PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow test-pretrained docs bench

demo: .venv/demo.installed
	$(BIN)/python examples/plot_quickstart.py

test: .venv/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n 2 -m 'not slow and not pretrained'

test-slow: .venv/test.installed
	$(BIN)/pytest -n 2 -m slow

# This downloads about 2 GB of models from Hugging Face.
test-pretrained: .venv/pretrained.installed
	$(BIN)/pytest -m pretrained tests/pretrained

# This runs the examples too.
docs: .venv/docs.installed
	$(BIN)/sphinx-build --fail-on-warning --quiet docs docs/_build

BENCHMARKS ?= mc_dropout linear serving solvers selective measures labelling laplace quality fitting recalibration neighbors tables novelty growth monitoring evidence many_answers

# baal, pytorch-ood and laplace-torch pin dependencies that the code we time does not need.
bench: .venv/bench.installed
	$(BIN)/python -m pip install --no-deps baal==2.1.0 structlog h5py pytorch-ood==0.4.0
	$(BIN)/python -m pip install --no-deps laplace-torch==0.5.1 \
		curvlinops-for-pytorch==3.0.1 einconv einops linear_operator opt_einsum \
		torchmetrics lightning-utilities
	for name in $(BENCHMARKS); do $(BIN)/python benchmarks/$$name.py || exit; done

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One stamp for each set of extras.
.venv/demo.installed: EXTRAS = pandas
.venv/%.installed: setup.cfg constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[$(or $(EXTRAS),$*)]"
	touch $@
