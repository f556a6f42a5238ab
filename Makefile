# uv comes from PATH, or else is installed into .tools with the system's Python.
UV := $(or $(shell command -v uv),.tools/bin/uv)
RUN := $(UV) run --no-sync
# Wheels that pip is told to take from disk, such as a CPU build of torch, serve uv as well.
ifdef PIP_FIND_LINKS
export UV_FIND_LINKS ?= $(PIP_FIND_LINKS)
endif

# Which build of Megatron and SGLang `make backends` installs: cuda or cpu.
DEVICE ?= $(if $(shell nvidia-smi --list-gpus 2>/dev/null),cuda,cpu)
# Runs a command in a network namespace that has only loopback.
OFFLINE := unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' -

.PHONY: setup backends environments quickstart quickstart-swarm dist test test-ray test-backends test-learning test-dist test-oldest gpu-check lint format lock

setup: $(UV)
	$(UV) sync --group dev --compile-bytecode

backends: setup .backends/megatron/built .backends/sglang/built

.backends/%/built: pyproject.toml $(wildcard packages/*/pyproject.toml scripts/backends/*.sh scripts/backends/*.txt) | $(UV)
	UV=$(UV) scripts/backends/build.sh $* $(DEVICE) $(@D)
	touch $@

environments: .tools/openenv/built .tools/verifiers/built

# Each conflicts with the other and with our pins, so the tests run it from an environment of its own.
.tools/%/built: scripts/environments/%.txt | $(UV)
	$(UV) venv --quiet --no-project --clear $(@D)
	$(UV) pip install --quiet --no-config --python $(@D) --requirements $<
	touch $@

# `uv run` adds what is missing from .venv and removes nothing.
quickstart: $(UV)
	$(UV) run --no-default-groups --extra llm apps/train_llm.py

quickstart-swarm: $(UV)
	$(UV) run --no-default-groups --extra swarm apps/train_swarm.py

dist: $(UV)
	$(UV) build --all-packages --clear

test: setup environments
	$(RUN) pytest --numprocesses auto --maxprocesses 8 --dist loadfile

test-learning: setup
	$(RUN) pytest --numprocesses auto -m learning

test-dist: setup dist
	UV=$(UV) scripts/try_wheels.sh

# In an environment of its own, with the test tools at their newest.
test-oldest: setup environments
	mkdir -p .tools
	$(RUN) scripts/oldest_pins.py > .tools/oldest.txt
	$(UV) venv --clear .tools/oldest
	$(UV) pip install --no-config --python .tools/oldest --constraints .tools/oldest.txt --group dev \
		$(addprefix --editable ,. $(wildcard packages/*))
	.tools/oldest/bin/pytest --numprocesses auto --dist loadfile

test-ray: setup
	$(OFFLINE) $(RUN) pytest -m 'ray and not backends' --numprocesses auto --maxprocesses 4 --dist loadgroup

# One at a time: beside other work on two cores, SGLang's prefill and decode servers stall.
test-backends: backends
	$(OFFLINE) .backends/megatron/bin/python -m pytest --backends tests/contracts tests/backends

# With no network and nothing installed: it uses .venv if there is one, else python3, or the PYTHON given.
gpu-check:
	PYTHON=$(PYTHON) scripts/gpu_check.sh

lint: setup
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy
	$(RUN) lint-imports
	$(RUN) deptry apps
	for package in packages/*; do $(RUN) --directory $$package deptry src || exit 1; done

format: setup
	$(RUN) ruff check --fix-only
	$(RUN) ruff format

lock: $(UV)
	$(UV) run --no-project scripts/write_pins.py

.tools/bin/uv:
	python3 -m venv .tools
	.tools/bin/pip install --quiet uv
