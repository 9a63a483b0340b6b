PYTHON ?= python3
VENV ?= .venv
LEDGER ?= ledger.sqlite
BIN := $(VENV)/bin
INSTALL_STAMP := $(VENV)/.installed
REFERENCE_LEDGER := experiments/reference.sqlite
SIMULATED_EXPERIMENTS := hashes ctr

.PHONY: sweep test lint docs bench reference

sweep: $(INSTALL_STAMP)
	set -e; for name in $(SIMULATED_EXPERIMENTS); do \
		$(BIN)/binexp sweep experiments/$$name.yaml --ledger "$(LEDGER)"; done

test: $(INSTALL_STAMP)
	$(BIN)/pytest -q

lint: $(INSTALL_STAMP)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(INSTALL_STAMP)
	$(BIN)/python docs/make_options.py > docs/options.md

bench: $(INSTALL_STAMP)
	$(BIN)/pip install --quiet --editable '.[bench]'
	$(BIN)/python -m benchmarks $(PARTS)

reference: $(INSTALL_STAMP)
	rm -rf $(REFERENCE_LEDGER) experiments/.binexp
	$(MAKE) sweep LEDGER=$(REFERENCE_LEDGER)
	$(BIN)/binexp sweep experiments/frontier.yaml --ledger $(REFERENCE_LEDGER)
	$(BIN)/binexp sweep experiments/outcomes.yaml --ledger $(REFERENCE_LEDGER)
	$(BIN)/binexp plot --mean --experiment frontier --ledger $(REFERENCE_LEDGER) -o docs/frontier.png \
		--where "teacher = dense"
	$(BIN)/python -m benchmarks reference

$(INSTALL_STAMP): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0 --editable '.[dev]'
	touch $@
