# The targets create a virtual environment in .venv. `make demo` installs only requirements-demo.txt into it,
# and the other targets add the rest of requirements.txt. To use an existing environment, name its interpreter:
#   make test PYTHON=python3
# ARGS goes to the script or to pytest:
#   make demo ARGS="--steps 200"
# docs/publishing.md describes the targets of a release.

ifndef PYTHON
PYTHON := .venv/bin/python
ENVIRONMENT := .venv/installed
DEMO_ENVIRONMENT := .venv/demo-installed
endif

INSTALL = $(@D)/bin/python -m pip install --no-compile
SITE_PACKAGES := import site; print(site.getsitepackages()[0])
BUILD := build
BUILDER := .tools/bin/kernel-builder
CHECKERS := .tools/checkers

# The tests of `make test-oldest`. They cover what differs between versions: Triton's compiler and interpreter,
# Dynamo, the `kernels` loader and transformers' models.
CORE := \
	tests/test_api.py \
	tests/test_offline_compilation.py \
	tests/faults/test_tensors.py::test_outputs_and_gradients_match_float64 \
	tests/faults/test_modes.py::test_one_graph_without_gradients \
	tests/publishing/test_kernels_ci.py \
	tests/models/test_lazy_logits.py \
	"tests/models/test_apply.py::test_a_family_trains_as_stock_does[triton-qwen3]" \
	"tests/models/test_experts.py::test_apply_reaches_the_kernels[mixtral]" \
	"tests/models/test_kernelize.py::test_by_layer_name_in_every_mode[compile]" \
	"tests/models/test_kernelize.py::test_our_helper_holds_after_train_and_eval[defaults]" \
	-k "not (built_by_builder or triton-float16 or triton-float32 or compiled)"

.PHONY: build demo test test-oldest test-legacy sweep bench lint clean require-gpu
.PHONY: tools check-tag release-build test-build publish load-back

build:
	python3 packaging/build_variants.py --out "$(BUILD)"

demo: build $(DEMO_ENVIRONMENT)
	LOCAL_KERNELS="org/liger=$(BUILD)" $(PYTHON) examples/finetune.py $(ARGS)

test: $(ENVIRONMENT)
	$(PYTHON) -m pytest -n auto --maxprocesses 12 --dist worksteal $(ARGS)

# This always runs in its own environment, whatever PYTHON is.
test-oldest: .venv-oldest/installed
	$(<D)/bin/python -m pytest $(CORE) $(ARGS)

# Plugin autoloading is off: pytest would load plugins from the newer packages that this environment shadows.
test-legacy: .venv-legacy/installed
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(<D)/bin/python -m pytest tests/legacy $(ARGS)

# liger-kernel's own tests of its ops and losses, run against liger. They need a GPU.
.PHONY: test-liger-kernel
LIGER_KERNEL := .tools/liger_kernel-0.8.7
test-liger-kernel: build $(ENVIRONMENT) $(LIGER_KERNEL)/PKG-INFO
	PYTHONPATH="$(BUILD)/torch-cuda:tests$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(PYTHON) -m support.liger_kernel_tests $(LIGER_KERNEL) $(ARGS)

.tools/liger_kernel-%/PKG-INFO: | $(ENVIRONMENT)
	$(PYTHON) -m pip download --quiet --no-deps --no-binary liger-kernel --dest .tools liger-kernel==$*
	tar -xzf .tools/liger_kernel-$*.tar.gz -C .tools

sweep: build $(ENVIRONMENT)
	LOCAL_KERNELS="org/liger=$(BUILD)" PYTHONPATH=tests $(PYTHON) -m support.sweep $(ARGS)

bench: build $(ENVIRONMENT)
	LOCAL_KERNELS="org/liger=$(BUILD)" $(PYTHON) -m benchmarks $(ARGS)

lint: $(ENVIRONMENT)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	PYTHONPATH=torch-ext $(PYTHON) -c "from importlinter.cli import lint_imports_command as main; main()"

# Without a GPU the tests pass on the interpreter, which would hide a runner's broken driver.
require-gpu: $(ENVIRONMENT)
	$(PYTHON) -c "import torch; print(torch.cuda.get_device_name())"

clean:
	rm -rf build dist out

# The steps of a release, in order.

check-tag:
	python3 packaging/check_tag.py "$$TAG"

release-build: $(BUILDER) $(ENVIRONMENT)
	$(PYTHON) packaging/run_builder.py $(BUILDER) --out "$(BUILD)"

test-build: $(ENVIRONMENT)
	LOCAL_KERNELS="org/liger=$(BUILD)" $(PYTHON) -m pytest tests/publishing -m kernels_ci $(ARGS)

publish: $(ENVIRONMENT)
	$(PYTHON) packaging/publish.py "$$REPO" --build "$(BUILD)" $(if $(DRY_RUN),--dry-run)

load-back: $(ENVIRONMENT)
	$(PYTHON) packaging/load_back.py "$$REPO" --build "$(BUILD)"

# Tools that only `.ci/run` and a release need. cargo installs the builder, and micromamba the checkers.

tools: $(BUILDER) $(CHECKERS)/bin/actionlint

# A debug build: the builder only copies and hashes a few files, so compile time matters more than its speed.
$(BUILDER):
	CARGO_PROFILE_DEV_DEBUG=false CARGO_PROFILE_DEV_DEBUG_ASSERTIONS=false \
		cargo install hf-kernel-builder --version 0.16.2 --locked --debug --quiet --root .tools

$(CHECKERS)/bin/actionlint:
	micromamba create --yes --quiet --prefix "$(abspath $(CHECKERS))" --override-channels --channel conda-forge \
		actionlint=1.7.12 nix=2.3.16

.venv/demo-installed: requirements-demo.txt
.venv/installed: requirements.txt requirements-demo.txt
.venv-oldest/installed: requirements-oldest.txt
.venv/demo-installed .venv/installed .venv-oldest/installed:
	python3 -m venv $(@D)
	$(INSTALL) -r $<
	touch $@

# This environment borrows torch from .venv-oldest through a .pth file. pip sees borrowed packages, whereas uv
# would install them again.
.venv-legacy/installed: requirements-legacy.txt .venv-oldest/installed
	python3 -m venv --clear $(@D)
	.venv-oldest/bin/python -c "$(SITE_PACKAGES)" > "$$($(@D)/bin/python -c "$(SITE_PACKAGES)")/oldest.pth"
	$(@D)/bin/python -m pip install --quiet --no-compile -r $<
	touch $@
