#!/usr/bin/env bash
# The doctor, the GPU tests and the GPU benchmarks, straight from the checkout. It installs and downloads nothing.
# Every part runs even if an earlier one fails. Name parts to run only those: gpu_check.sh [doctor] [tests] [benchmarks]
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-$([ -x .venv/bin/python ] && echo .venv/bin/python || echo python3)}
sources=("$PWD/apps" "$PWD"/packages/*/src)
PYTHONPATH=$(IFS=:; echo "${sources[*]}")${PYTHONPATH:+:$PYTHONPATH}
export PYTHONPATH PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1

if ! "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    echo "$python finds no GPU. To use another interpreter: make gpu-check PYTHON=PATH" >&2
    exit 2
fi

# An image made for deep learning usually has every other library that is needed.
if ! "$python" -c 'import pydantic, ruamel.yaml, tensorboardX, pytest, xdist'; then
    echo "Put pydantic, ruamel.yaml, tensorboardX and pytest-xdist on PYTHONPATH, or run: make setup" >&2
    exit 2
fi

doctor() { "$python" apps/train_llm.py doctor --device cuda; }

tests() {
    # Only files with GPU tests are collected, as the others import libraries that a GPU machine may lack.
    # Most of the time goes into compiling kernels, which the workers do side by side.
    "$python" -m pytest -q -m 'gpu and not ray' --numprocesses 8 \
        tests/relax_backends/test_{triton_kernels,families,embedded_engine,forward,torch_trainer,lora}.py \
        tests/contracts/test_{engine,trainer}.py tests/end_to_end/test_training.py \
        $("$python" -c 'import gymnasium, numba, zmq' && echo tests/gsp_agents/test_{actor,learners}.py)
}

benchmarks() {
    "$python" benchmarks/llm_step.py --device cuda --peer plain --only decode_limit train_limit long_response
}

failed=()
for part in ${*:-doctor tests benchmarks}; do
    [[ $part =~ ^(doctor|tests|benchmarks)$ ]] || { echo "There is no part $part." >&2; exit 2; }
    echo "== $part (after $SECONDS s)"
    "$part" || failed+=("$part")
done
echo "== ${failed[*]:-nothing} failed (after $SECONDS s)"
[[ ${#failed[@]} == 0 ]]
