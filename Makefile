PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint

# make demo [DATA=photos] [OUT=folder]. The shell reads both from the environment, spaces and all.
export DATA OUT
demo: $(VENV)/.installed
ifdef DATA
	$(BIN)/fieldmark train "$$DATA" --out "$${OUT:-runs/$$(basename "$$DATA")}"
else
	$(BIN)/fieldmark demo --out "$${OUT:-runs/demo}"
endif
	@echo "The command is $(BIN)/fieldmark; '. $(BIN)/activate' puts it on your PATH."

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadgroup

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fieldmark needs Python 3.11 or newer: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	@echo "Installing into $(VENV). With PyTorch, this takes a few minutes the first time."
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@ $(VENV)/.installed
