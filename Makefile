# uv comes from PATH, or else is installed into .tools with the system's Python.
UV := $(or $(shell command -v uv),.tools/bin/uv)
# Wheels that pip is told to take from disk, such as a CPU build of torch, serve uv as well.
ifdef PIP_FIND_LINKS
export UV_FIND_LINKS ?= $(PIP_FIND_LINKS)
endif

.PHONY: setup quickstart quickstart-swarm test test-ray lint format lock

setup: $(UV)
	$(UV) sync --compile-bytecode

quickstart: setup
	$(UV) run apps/train_llm.py

quickstart-swarm: setup
	$(UV) run apps/train_swarm.py

test: setup
	$(UV) run pytest

# In a network namespace that has only loopback.
test-ray: setup
	unshare --map-root-user --net sh -c 'ip link set lo up && $(UV) run --no-sync pytest -m ray'

lint: setup
	$(UV) run ruff check
	$(UV) run ruff format --check
	$(UV) run mypy
	$(UV) run lint-imports

format: setup
	$(UV) run ruff check --fix-only
	$(UV) run ruff format

lock: $(UV)
	$(UV) run --no-project scripts/write_pins.py

.tools/bin/uv:
	python3 -m venv .tools
	.tools/bin/pip install --quiet uv
