# uv comes from PATH, or else is installed into .tools with the system's Python.
UV := $(or $(shell command -v uv),.tools/bin/uv)
# Wheels that pip is told to take from disk, such as a CPU build of torch, serve uv as well.
ifdef PIP_FIND_LINKS
export UV_FIND_LINKS ?= $(PIP_FIND_LINKS)
endif

# Which build of Megatron and SGLang `make backends` installs: cuda or cpu.
DEVICE ?= $(if $(shell nvidia-smi --list-gpus 2>/dev/null),cuda,cpu)
# Runs a command in a network namespace that has only loopback.
OFFLINE := unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' -

.PHONY: setup backends quickstart quickstart-swarm dist test test-ray test-backends test-learning test-dist test-oldest lint format lock

setup: $(UV)
	$(UV) sync --compile-bytecode

backends: setup .backends/megatron/built .backends/sglang/built

.backends/%/built: pyproject.toml $(wildcard packages/*/pyproject.toml scripts/backends/*.sh scripts/backends/*.txt) | $(UV)
	UV=$(UV) scripts/backends/build.sh $* $(DEVICE) $(@D)
	touch $@

quickstart: setup
	$(UV) run apps/train_llm.py

quickstart-swarm: setup
	$(UV) run apps/train_swarm.py

dist: $(UV)
	$(UV) build --all-packages --clear

test: setup
	$(UV) run pytest --numprocesses auto --maxprocesses 8 --dist loadfile

test-learning: setup
	$(UV) run pytest --numprocesses auto -m learning

test-dist: setup dist
	UV=$(UV) scripts/try_wheels.sh

# In an environment of its own, with the test tools at their newest.
test-oldest: setup
	mkdir -p .tools
	$(UV) run scripts/oldest_pins.py > .tools/oldest.txt
	$(UV) venv --clear .tools/oldest
	$(UV) pip install --no-config --python .tools/oldest --constraints .tools/oldest.txt --group dev \
		$(addprefix --editable ,. $(wildcard packages/*))
	.tools/oldest/bin/pytest --numprocesses auto --dist loadfile

test-ray: setup
	$(OFFLINE) $(UV) run --no-sync pytest -m 'ray and not backends'

test-backends: backends
	$(OFFLINE) .backends/megatron/bin/python -m pytest --backends tests/contracts tests/backends

lint: setup
	$(UV) run ruff check
	$(UV) run ruff format --check
	$(UV) run mypy
	$(UV) run lint-imports
	$(UV) run deptry apps
	for package in packages/*; do $(UV) run --no-sync --directory $$package deptry src || exit 1; done

format: setup
	$(UV) run ruff check --fix-only
	$(UV) run ruff format

lock: $(UV)
	$(UV) run --no-project scripts/write_pins.py

.tools/bin/uv:
	python3 -m venv .tools
	.tools/bin/pip install --quiet uv
