PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

WORKERS := --numprocesses auto --maxprocesses 4 --dist loadfile
NOTEBOOKS := $(patsubst notebooks/%.ipynb,%,$(wildcard notebooks/*.ipynb))

.PHONY: demo lab test quick seal gpu-check lint pytest notebooks fresh-notebook-folder

# Train DPaRL on the generated demo set. Other settings: make demo ARGS="-p data photos/"
demo: .venv/lab.installed
	mkdir -p runs
	$(BIN)/papermill notebooks/02_train_stages.ipynb runs/02_train_stages.ipynb --log-output --no-progress-bar $(ARGS)
	@echo "The notebook with its figures is runs/02_train_stages.ipynb. Open it with: make lab"

lab: .venv/lab.installed
	$(BIN)/jupyter lab

test: lint pytest
	OMP_NUM_THREADS=1 $(MAKE) --jobs 2 notebooks

# Check a new machine. It installs nothing: without .venv, it uses the Python at hand.
gpu-check: PYTHON := python3
gpu-check:
	$(PYTHON) -m dparl_kit.benchmark.node_check $(ARGS)

# For a release: record the code that decides results, so that only later edits of it make other runs.
seal: .venv/dev.installed
	$(BIN)/python -c "from dparl_kit.training.code_used import seal; seal()"

quick: .venv/dev.installed
	$(BIN)/pytest $(WORKERS) -m "not slow"

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

pytest: .venv/dev.installed
	$(BIN)/pytest $(WORKERS)

# Each notebook runs at its small setting; nbval then runs that output again and compares.
notebooks: $(NOTEBOOKS:%=notebook-%)

notebook-%: export DPARL_CACHE := $(CURDIR)/build/cache
notebook-%: .venv/dev.installed fresh-notebook-folder
	mkdir build/notebooks/$*
	$(BIN)/papermill notebooks/$*.ipynb build/notebooks/$*/$*.ipynb -f tests/notebooks/$*.yaml --cwd build/notebooks/$* --no-progress-bar
	$(BIN)/pytest -q --nbval --nbval-sanitize-with tests/notebooks/sanitize.cfg build/notebooks/$*/$*.ipynb

fresh-notebook-folder:
	rm -rf build/notebooks
	mkdir -p build/notebooks

.PRECIOUS: .venv/%.installed
.venv/%.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --editable ".[$*]"
	touch $@
