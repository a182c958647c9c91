PYTHON ?= python3
PYTHON_FOR_PEERS ?= $(PYTHON)
WORKERS ?= 2
DATA_DIR ?= data
BIN := .venv/bin
# Reference values, and the manual's links and generated pages.
QUICK_TESTS := tests/optim/test_core_reference.py tests/optim/test_rivals_reference.py tests/optim/test_peers.py \
	tests/optim/test_refusals_and_declarations.py tests/network/test_network_reference.py \
	tests/compression/test_golden_compressors.py tests/topology/test_golden_graphs.py \
	tests/test_manual.py tests/parameters/test_flags.py::test_the_flag_reference_is_current
# The tests start hundreds of processes, each of which would otherwise compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo check test test-quick test-docs test-slow test-gpu test-lowest lint docs site bench bench-gpu suite

demo: .venv/installed
	$(BIN)/pcode compare CHOCO-SGD SPARQ-SGD DeTAG CP-SGD TiCoPD --config configs/quickstart.yaml --num_iterations 400 --out runs/demo

# One core lints while the other tests.
check: .venv/installed-for-tests
	$(MAKE) --no-print-directory --jobs 2 --keep-going --output-sync --old-file $< lint test-quick

test-quick: .venv/installed-for-tests
	OMP_NUM_THREADS=1 $(BIN)/pytest --quiet $(QUICK_TESTS)

test: .venv/installed-for-tests
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

test-docs: .venv/installed-for-tests
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 -m manual

test-slow: .venv/installed-for-tests .venv/installed-for-examples
	OMP_NUM_THREADS=1 $(BIN)/pytest -m slow $(TESTS)

test-gpu: .venv/installed-for-tests
	OMP_NUM_THREADS=1 $(BIN)/pytest -n $(WORKERS) -m gpu tests/gpu

test-lowest: .lowest/installed
	OMP_NUM_THREADS=1 .lowest/bin/pytest -n $(WORKERS) --dist worksteal $(TESTS)

lint: .venv/installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/python website/reference_pages.py
	$(BIN)/python website/results_page.py

# The folders start empty, so that no page outlives its file and no warning hides in a cache.
site: .venv/installed-for-site
	rm -rf build/site build/site-work
	mkdir -p build/site-work/pages
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir website --doctree-dir build/site-work/doctrees build/site-work/pages build/site
	@echo "Open build/site/index.html"

bench: .venv/installed
	-$(MAKE) .peers/installed
	$(BIN)/python benchmarks/main.py

bench-gpu: .venv/installed
	$(BIN)/python benchmarks/gpu.py

# It goes on from where it was stopped. METHODS="a b" measures only those.
suite: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pcode.experiments.suite.stored $(METHODS) --data_dir $(DATA_DIR)

.venv/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	command -v mpirun || command -v mpiexec || $(BIN)/pip install --quiet mpich==5.0.2
	touch $@

.venv/installed-for-tests: .venv/installed requirements-dev.txt
	$(BIN)/pip install --quiet -r requirements-dev.txt
	touch $@

.venv/installed-for-examples: .venv/installed requirements-examples.txt
	$(BIN)/pip install --quiet -r requirements.txt -r requirements-examples.txt
	touch $@

.venv/installed-for-site: .venv/installed requirements-docs.txt
	$(BIN)/pip install --quiet -r requirements.txt -r requirements-docs.txt
	touch $@

# Each dependency and extra of pyproject.toml at its lower bound, and the tools that the tests import.
.lowest/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv --clear .lowest
	sed -n '/^dependencies/,/^\[project.scripts/p' pyproject.toml | grep -o '[A-Za-z0-9_.-]*>=[0-9.]*' | sed 's/>=/==/' > .lowest/pins.txt
	grep -E '^(hypothesis|nbclient|nbformat|pytest|pytest-xdist)==' requirements-dev.txt >> .lowest/pins.txt
	.lowest/bin/pip install --quiet -r .lowest/pins.txt statsmodels
	.lowest/bin/pip install --quiet --no-deps --editable .
	touch $@

# The libraries that the benchmarks compare with. decent-bench needs Python 3.13.
.peers/installed: Makefile
	$(PYTHON_FOR_PEERS) -m venv .peers
	.peers/bin/pip install --quiet jax==0.10.2 tvopt==0.2.7 GPy==1.16.1 matplotlib 'decent-bench==0.3.0; python_version >= "3.13"'
	touch $@
