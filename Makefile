# Each target does its own set-up. All it needs is Python 3.11 or later.
PYTHON ?= python3
UV_VERSION := 0.13.15
UV := .venv-uv/bin/uv
# uv does not read pip's settings; a local folder of wheels should serve both.
export UV_FIND_LINKS ?= $(PIP_FIND_LINKS)
ifeq ($(UV_FIND_LINKS),)
unexport UV_FIND_LINKS
endif
# Many images set this. Every process would then compile each module that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install quickstart test test-families test-processes test-hosts test-storage test-slurm \
	test-cuda test-reference test-real-data test-tutorials test-wheel test-newest test-tpu test-tools \
	lint docs lock bench

install: .venv/.installed

quickstart: install
	.venv/bin/llm quickstart --out quickstart

# Tiny models spend their time compiling, so most tiers turn XLA's optimisations off. Those of processes,
# released models, real data and the wheel keep them, to test what users run.
test: install
	JAX_DISABLE_MOST_OPTIMIZATIONS=1 .venv/bin/pytest -n 2

test-families: install
	JAX_DISABLE_MOST_OPTIMIZATIONS=1 .venv/bin/pytest -n 2 -m families

test-processes: install
	.venv/bin/pytest -n 2 -m processes

test-hosts: install
	JAX_DISABLE_MOST_OPTIMIZATIONS=1 .venv/bin/pytest -m hosts

test-storage: install
	JAX_DISABLE_MOST_OPTIMIZATIONS=1 .venv/bin/pytest -m storage
	.venv/bin/python -m tools.bench_data --storage --quick

test-slurm: install
	JAX_DISABLE_MOST_OPTIMIZATIONS=1 .venv/bin/pytest -m slurm

test-cuda: .venv-cuda/.installed
	.venv-cuda/bin/pytest -m cuda

RELEASED := $(addprefix tests/reference/test_,released.py published_scores.py)
test-reference: export LLM_TEST_TRANSFORMERS4 = $(abspath .venv-transformers4/bin/python)
# Otherwise PyTorch's idle threads spin on the other worker's core.
test-reference: export OMP_WAIT_POLICY = PASSIVE
test-reference: .venv-torch/.installed .venv-transformers4/.installed
	JAX_DISABLE_MOST_OPTIMIZATIONS=1 .venv-torch/bin/pytest -n 2 -m reference $(addprefix --ignore=,$(RELEASED))
	.venv-torch/bin/pytest -n 2 -m reference $(RELEASED)

NEEDS_DATA = $(if $(LLM_TEST_DATA),,$(error Set LLM_TEST_DATA to the folder of real text; see docs/development.md))
test-tutorials: .venv-torch/.installed
	$(NEEDS_DATA)
	JAX_DISABLE_MOST_OPTIMIZATIONS=1 .venv-torch/bin/pytest -m tutorials

test-real-data: install
	$(NEEDS_DATA)
	.venv/bin/pytest -n 2 -m real_data
	.venv/bin/python -m tools.curves $(LLM_TEST_DATA) $(if $(LLM_TEST_BRIEF),,roberta-tiny) transformer-tiny --steps 200
	.venv/bin/python -m tools.labelled_parts $(LLM_TEST_DATA) $$(mktemp -d)

test-tpu: .venv-tpu/.installed
	JAX_FORCE_TPU_INIT=1 TPU_SKIP_MDS_QUERY=1 .venv-tpu/bin/pytest -m tpu

test-wheel: $(UV)
	UV=$(abspath $(UV)) PYTHON=$(PYTHON) tools/check_wheel.sh

# The newest versions that pyproject.toml allows, not the locked ones.
NEWEST_PYTHON ?= 3.12
test-newest: $(UV)
	$(UV) venv -q --clear --python $(NEWEST_PYTHON) .venv-newest
	$(UV) pip install -q --upgrade --python .venv-newest -e '.[dev]'
	.venv-newest/bin/python -c 'import jax; print("jax", jax.__version__)'
	JAX_DISABLE_MOST_OPTIMIZATIONS=1 .venv-newest/bin/pytest -n 2 -m smoke

# A short slice of each long measurement, so that none rots. The first includes the training benchmark.
test-tools: .venv-torch/.installed
	JAX_DISABLE_MOST_OPTIMIZATIONS=1 .venv-torch/bin/python -m tools.gpu_check --cpu
ifndef LLM_TEST_BRIEF
	for recipe in tools/shapes/bert-5m.yaml tools/shapes/t5-9m.yaml; do \
		JAX_DISABLE_MOST_OPTIMIZATIONS=1 .venv-torch/bin/python -m tools.bench_train $$recipe \
			model.width=32 data.seq_len=32 --baseline torch --rounds 1 --steps 1 || exit; done
	JAX_DISABLE_MOST_OPTIMIZATIONS=1 .venv-torch/bin/python -m tools.bench_command gpt-tiny --steps 40 --save-every 20
	.venv-torch/bin/python -m tools.bench_data --quick
	.venv-torch/bin/python -m tools.bench_data --workers --quick
	.venv-torch/bin/python -m tools.bench_mixture --quick
	.venv-torch/bin/python -m tools.bench_prepare --megabytes 1 --rounds 1
	.venv-torch/bin/python -m tools.bench_convert --quick
	.venv-torch/bin/python -m tools.bench_save --quick
	JAX_DISABLE_MOST_OPTIMIZATIONS=1 .venv-torch/bin/python -m tools.bench_generate google-t5/t5-small \
		--batch 1 --tokens 4 --rounds 1
	JAX_DISABLE_MOST_OPTIMIZATIONS=1 .venv-torch/bin/python -m tools.bench_word2vec docs/*.md \
		--recipes cbow-tiny --vocab-size 1000 --epochs 1 --rounds 1
	JAX_DISABLE_MOST_OPTIMIZATIONS=1 .venv-torch/bin/python -m tools.soak --faults 3
	$(if $(LLM_TEST_DATA),.venv-torch/bin/python -m tools.false_alarms $(LLM_TEST_DATA) llama-tiny)
endif

bench: install .venv-torch/.installed
	for recipe in bench-small tools/shapes/bert-5m.yaml tools/shapes/t5-9m.yaml; do \
		.venv-torch/bin/python -m tools.bench_train $$recipe --steps 3 || exit; done
	for recipe in bench-124m tools/shapes/bert-110m.yaml tools/shapes/t5-220m.yaml; do \
		.venv-torch/bin/python -m tools.bench_train $$recipe --rounds 5 --steps 1 || exit; done
	.venv/bin/python -m tools.bench_command bench-small
	.venv-torch/bin/python -m tools.bench_data
	.venv/bin/python -m tools.bench_data --workers
	.venv/bin/python -m tools.bench_mixture
	.venv/bin/python -m tools.bench_prepare
	.venv-torch/bin/python -m tools.bench_generate openai-community/gpt2 HuggingFaceTB/SmolLM2-135M \
		google-t5/t5-small facebook/bart-base
	.venv-torch/bin/python -m tools.bench_convert
	.venv-torch/bin/python -m tools.bench_save

lint: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

docs: install
	.venv/bin/python -m tools.recipe_reference > docs/recipe-reference.md
	.venv/bin/python -m tools.recipe_index > configs/index.json

lock: $(UV)
	$(UV) pip compile -q pyproject.toml --extra dev --extra emulators --extra gcs --extra s3 \
		--universal --python-version 3.11 --no-header --no-annotate \
		-o requirements.lock

$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/pip install -q uv==$(UV_VERSION)

# The others compile only what they import: a small part of what they hold.
.venv/.installed: PACKAGES = --compile-bytecode -r requirements.lock -e .
.venv-tpu/.installed: PACKAGES = -r requirements.lock -e '.[tpu]'
# Only the compiler: no driver and no CUDA libraries.
.venv-cuda/.installed: PACKAGES = -r requirements.lock -e . jax-cuda13-pjrt==0.10.2 jax-cuda13-plugin==0.10.2
# The reference implementations live apart: transformers needs an older `tokenizers` than the lock has.
.venv-torch/.installed: PACKAGES = -e '.[dev,torch,harness]' torch==2.13.0 transformers==5.27.1 gensim==4.4.0
# Exports must also load in transformers 4. It needs older libraries than `llm` allows, so it is on its own.
.venv-transformers4/.installed: PACKAGES = torch==2.13.0 transformers==4.57.6
%/.installed: pyproject.toml requirements.lock | $(UV)
	$(UV) venv -q --seed --allow-existing --python $(PYTHON) $(@D)
	$(UV) pip install -q --python $(@D) $(PACKAGES)
	touch $@
