# Each target creates the environment that it needs, in .venv.
PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
JOBS ?= 2

BIN := .venv/bin
PINS := torch==2.13.0 transformers==5.27.1
INSTALL := $(BIN)/pip install --disable-pip-version-check
NATIVE := $(shell find csrc tests benchmarks -name '*.h' -o -name '*.hpp' -o -name '*.c' -o -name '*.cpp')
HOST := setup.py $(filter csrc/%,$(NATIVE))

# torch_npu breaks `import torch` where there is no CANN, so only its own tests see it.
TORCH_NPU := .venv/apart/torch-npu-2.13.0
# Threads that spin while they wait would starve the other workers.
PYTEST := OMP_WAIT_POLICY=passive TORCH_PYPTO_TEST_TORCH_NPU=$(abspath $(TORCH_NPU)) $(BIN)/python -m pytest -q
STAND_IN := $(BIN)/python -m tests.executors.ascend.stand_in $(TORCH_NPU) -q -n $(JOBS) --dist worksteal
# Both are imported as `triton`, so each has a folder of its own.
TRITON := .venv/apart/triton-3.7.1
TRITON_ASCEND := .venv/apart/triton-ascend-3.2.0
INTERPRETED := PYTHONPATH=$(abspath $(TRITON)) TRITON_INTERPRET=1
OLDER := transformers-4.57 transformers-5.17 torch-2.9 torch-2.10

.PHONY: demo test quick thorough emitted lint sanitize compat triton apart

demo: .venv/.built
	$(BIN)/torch-pypto generate $(MODEL) --compile --strict --max-new-tokens 96

test: .venv/.dev $(TORCH_NPU)
	$(PYTEST) -n $(JOBS) --dist worksteal -m "not thorough"

quick: .venv/.dev
	$(PYTEST) -n $(JOBS) --dist worksteal -m "not slow and not thorough"

thorough: .venv/.dev $(TRITON)
	$(PYTEST) -n $(JOBS) --dist worksteal -m "thorough and not triton"
	$(INTERPRETED) $(PYTEST) -n $(JOBS) --dist worksteal -m "thorough and triton"

emitted: .venv/.dev $(TORCH_NPU)
	$(STAND_IN) $(wildcard tests/executors/ascend/emitted/*.py)
	$(STAND_IN) -m thorough $(wildcard tests/executors/ascend/cases/*.py)
	$(STAND_IN) tests/executors/ascend/twenty_cores.py
	$(STAND_IN) -m npu

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

# The formats with groups come from test_formats.py, not the conformance cases.
# avx512_vnni has no code that avx512 and avx512_bf16 both lack.
# Instrumented kernels take several times as long to compile at -O1.
sanitize: .venv/.dev
	rm -rf build/sanitize
	CPPFLAGS=-g1 CXXFLAGS="-fsanitize=address,undefined -fno-sanitize-recover=all -O0" \
	    $(BIN)/python setup.py -q build -b build/sanitize --build-lib build/sanitize/lib
	cd build/sanitize/lib && ASAN_OPTIONS=detect_leaks=0 OMP_WAIT_POLICY=passive \
	    LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	    ../../../$(BIN)/python -m pytest -q -s -n $(JOBS) --dist worksteal -m "not slow" -k "not fake_kernel and not -in_ and not avx512_vnni" \
	    -o pythonpath="$$PWD $(CURDIR)" $(CURDIR)/tests/executors/cpu \
	    $(patsubst %,$(CURDIR)/tests/ops/test_%.py,arguments conformance gqa)

triton: .venv/.dev $(TRITON) $(TRITON_ASCEND)
	$(INTERPRETED) $(PYTEST) -n $(JOBS) --dist worksteal -m "triton and not thorough"
	TORCH_PYPTO_TEST_TRITON=$(abspath $(TRITON)) TORCH_PYPTO_TEST_TRITON_ASCEND=$(abspath $(TRITON_ASCEND)) \
	    $(PYTEST) -n $(JOBS) tests/executors/triton/test_compile.py

compat: $(OLDER:%=compat-%)

# The newer huggingface_hub declares a pytest plugin that the older one in front of it lacks.
.PRECIOUS: .venv/older/%
compat-%: .venv/.dev .venv/older/%
	PYTHONPATH=.venv/older/$* PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(PYTEST) -p xdist -n $(JOBS) -m compat \
	    $$(grep -rl --include="test_*.py" mark.compat tests)

.venv/.created:
	$(PYTHON) -m venv .venv
	$(INSTALL) $(PINS) "setuptools>=77" "pybind11>=3.0"
	touch $@

.venv/.built: .venv/.created pyproject.toml $(HOST)
	$(INSTALL) --no-build-isolation -e .
	touch $@

# Reads the extras from pyproject.toml, since installing ".[dev]" would build the kernels again.
.venv/.dev: .venv/.built
	$(BIN)/python -c 'import tomllib; extras = tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]; print(*extras["dev"], *extras["pypto"], sep="\n")' > $@.txt
	$(INSTALL) $(PINS) pypto==0.2.0 -r $@.txt
	touch $@

apart: $(TORCH_NPU) $(TRITON) $(TRITON_ASCEND) .venv/older/transformers-4.57 .venv/older/torch-2.10

$(TORCH_NPU): | .venv/.created
	$(INSTALL) --no-deps --target $@ torch-npu==2.13.0

$(TRITON): | .venv/.created
	$(INSTALL) --no-deps --no-compile --target $@ triton==3.7.1

$(TRITON_ASCEND): | .venv/.created
	$(INSTALL) --no-deps --no-compile --target $@ triton-ascend==3.2.0 ascendnpu-ir==1.2.0

.venv/older/%: | .venv/.created
	$(INSTALL) --target $@ "$(subst -,==,$*).*"
