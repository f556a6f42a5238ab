#!/usr/bin/env bash
# Install the wheels of dist/ in each documented combination, each in a new environment, and use them there.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
uv=$(realpath "$(command -v "${UV:-uv}")")
model=$root/tests/released/formats/1/model
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
"$root/.venv/bin/python" - "$root/pyproject.toml" >pins.txt <<'PYTHON'
import sys, tomllib
print(*tomllib.load(open(sys.argv[1], "rb"))["tool"]["uv"]["constraint-dependencies"], sep="\n")
PYTHON

# Every environment has the same path, so with caches kept outside it, each module and kernel is compiled only once.
unset PYTHONDONTWRITEBYTECODE PYTHONPATH
export PYTHONPYCACHEPREFIX=$scratch/bytecode NUMBA_CACHE_DIR=$scratch/kernels HF_HUB_OFFLINE=1

install() {
    echo "== $* (after $SECONDS s)"
    local name wheels=()
    for name in "$@"; do wheels+=("$root/dist/${name//-/_}"-*.whl); done
    "$uv" venv --quiet --clear --python "$root/.venv/bin/python" env
    "$uv" pip install --quiet --python env --constraints pins.txt "${wheels[@]}"
}

example() {
    install "$@"
    tar -xzf "$root/dist/${1//-/_}"-*.tar.gz --strip-components 1 --wildcards '*/example.py'
    env/bin/python example.py
}

lacks() {
    "$uv" pip list --quiet --python env >installed.txt
    if grep -E "^($1) " installed.txt; then
        echo "This install should not bring that package." >&2
        exit 1
    fi
}

refuses() {
    local status=0
    "env/bin/$1" 2>refusal.txt || status=$?
    if [[ $status != 2 ]] || ! grep "^error: $1 needs" refusal.txt; then
        cat refusal.txt >&2
        echo "$1 should exit with 2 and say what to install." >&2
        exit 1
    fi
}

example gsp-buffers; lacks torch
example swarm-zmq; lacks torch
example swarm-sim; lacks 'torch|swarm-zmq'
example gsp-agents gsp-buffers; lacks 'swarm-sim|swarm-zmq'
example relax-dcs; lacks 'ray|transformers'
example relax-core
example relax-rollout relax-core
example relax-backends relax-core relax-dcs

install relax-{core,backends,rollout,dcs}; lacks relax-gsp
env/bin/python "$root/examples/llm_library.py" "$model"

install gsp-{agents,buffers} swarm-sim; lacks 'relax-gsp|swarm-zmq'
env/bin/python "$root/examples/swarm_library.py"

install relax-{gsp,core,backends,rollout,dcs}; lacks 'gymnasium|pyzmq'
env/bin/train-llm --hf-checkpoint "$model" --num-rollout 1 --eval-max-prompts 2 --save llm
refuses train-swarm
refuses serve-swarm

install relax-gsp gsp-{agents,buffers} swarm-{sim,zmq}; lacks 'transformers|datasets'
env/bin/train-swarm --num-steps 128 --warmup 64 --eval-episodes 1 --seeds 1 --save swarm
refuses train-llm

install relax-{gsp,core,backends,rollout,dcs} gsp-{agents,buffers} swarm-{sim,zmq}
for command in train-llm train-swarm serve-swarm; do "env/bin/$command" --help >/dev/null; done
echo "== done (after $SECONDS s)"
