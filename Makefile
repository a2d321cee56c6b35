# The targets make their own environment in .venv. To use one that exists, name its interpreter:
#   make test PYTHON=python3
# ARGS goes to the script or to pytest:
#   make demo ARGS="--steps 200"

ifndef PYTHON
PYTHON := .venv/bin/python
ENVIRONMENT := .venv/installed
endif

.PHONY: build demo test bench lint clean

build:
	python3 packaging/build_variants.py

demo: build $(ENVIRONMENT)
	LOCAL_KERNELS=org/liger=build $(PYTHON) examples/finetune.py $(ARGS)

test: $(ENVIRONMENT)
	$(PYTHON) -m pytest -n auto --maxprocesses 12 $(ARGS)

bench: build $(ENVIRONMENT)
	LOCAL_KERNELS=org/liger=build $(PYTHON) -m benchmarks $(ARGS)

lint: $(ENVIRONMENT)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	PYTHONPATH=torch-ext $(PYTHON) -c "from importlinter.cli import lint_imports_command as main; main()"

clean:
	rm -rf build dist out

.venv/installed: requirements.txt
	python3 -m venv .venv
	.venv/bin/python -m pip install --no-compile -r requirements.txt
	touch $@
