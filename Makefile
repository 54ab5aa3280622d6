# Each can be set on the command line: `make run VENV=/scratch/me/venv TORCH=cu126 ARGS="dataset=tiny"`.
VENV ?= .venv
EXTRAS ?=
TORCH ?=
PYTHON ?= $(shell scripts/find-python)
ARGS ?=

BIN := $(VENV)/bin
UV := $(or $(shell command -v uv),.tools/bin/uv)
# The pinned torch is not built for every CUDA version, so a chosen build takes the newest that it has.
PINS := $(if $(TORCH),--torch-backend $(TORCH) --reinstall-package torch,--constraints constraints.txt)
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --dist loadfile --no-loadscope-reorder
comma := ,
# Deep Lake calls home, so outside CI it is tested only if you have installed it.
TESTED := cell-load,cellstream,hf,homeobox,scanpy,scdl,scvi,slaf,soma,tiledb,tensorflow,s3$(if $(CI),$(comma)deeplake)

.PHONY: help run field check test lint install constraints

help:  ## List these targets
	@awk -F ':.*## ' '/^[a-z]+:.*## / {printf "make %-12s %s\n", $$1, $$2}' Makefile

run: $(VENV)/.installed  ## Compare the main loaders. ARGS="key=value ..." passes overrides
	@$(BIN)/python -m bench -m $(if $(findstring sweep=,$(ARGS)),,dataset=small_gzip loader=annbatch$(comma)scdataset$(comma)mapped_collection$(comma)direct) $(ARGS)

field: $(VENV)/.tested  ## Install the other loaders, and run the standard with all of them. It resumes. ARGS as for `run`
	$(BIN)/python -m bench sweep=standard 'loader=glob(*)' resume=true hydra.sweep.dir=multirun/field $(ARGS)

check: lint  ## Lint, and run the quick tests
	$(PYTEST) -n 2 -m "not slow" $(ARGS)

test: $(VENV)/.tested  ## Install the other loaders, and run every test. ARGS goes to pytest
	$(PYTEST) -n 3 $(ARGS)

lint: $(VENV)/.tested  ## Run ruff, mypy and import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: | $(UV)  ## Set up VENV. EXTRAS=cuda13 adds an extra, and TORCH=cpu or cu126 picks torch's build
	@test -x $(BIN)/python || $(UV) venv --quiet --python "$(PYTHON)" $(VENV)
	@echo "Installing into $(VENV). The first time takes a few minutes."
	@$(UV) pip install --quiet $(if $(CI),,--compile-bytecode) --python $(BIN)/python $(PINS) --group dev \
		--editable ".[lamin$(if $(EXTRAS),$(comma)$(EXTRAS))]"
	@touch $(VENV)/.installed

constraints: | $(UV)  ## Pin the newest versions that resolve
	$(UV) pip compile --quiet --universal --python-version 3.12 --python "$(PYTHON)" --upgrade --no-header --no-annotate \
		$(addprefix --extra ,$(subst $(comma), ,lamin,deeplake,$(TESTED))) --group dev pyproject.toml --output-file constraints.txt

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(MAKE) --no-print-directory install

$(VENV)/.tested: $(VENV)/.installed
	@$(MAKE) --no-print-directory install EXTRAS=$(TESTED)
	@touch $@

.tools/bin/uv:
	python3 -m venv .tools
	.tools/bin/pip install --quiet uv
