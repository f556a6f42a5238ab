#!/usr/bin/env bash
# Install each wheel of dist/ in a new environment, with only the siblings that it needs, and run its example.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
uv=$(realpath "$(command -v "${UV:-uv}")")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
"$root/.venv/bin/python" - "$root/pyproject.toml" >pins.txt <<'PYTHON'
import sys, tomllib
print(*tomllib.load(open(sys.argv[1], "rb"))["tool"]["uv"]["constraint-dependencies"], sep="\n")
PYTHON

install() {
    echo "== $1"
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
    if "$uv" pip list --quiet --python env | grep -E "^($1) "; then
        echo "It should not bring that." >&2
        exit 1
    fi
}

example gsp-buffers; lacks torch
example swarm-zmq; lacks torch
example swarm-sim; lacks torch
example gsp-agents gsp-buffers
example relax-dcs; lacks 'ray|transformers'
example relax-core
example relax-rollout relax-core
example relax-backends relax-core relax-dcs

install relax-gsp relax-{core,backends,rollout,dcs} gsp-{agents,buffers} swarm-{sim,zmq}
env/bin/train-llm --hf-checkpoint "$root/tests/released/formats/1/model" --num-rollout 1 --eval-max-prompts 2 --save llm
env/bin/train-swarm --num-steps 128 --warmup 64 --eval-episodes 1 --seeds 1 --save swarm
