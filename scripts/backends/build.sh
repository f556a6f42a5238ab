#!/usr/bin/env bash
# Build one backend's environment: build.sh megatron|sglang cpu|cuda FOLDER. Run it from the repository's root.
set -euo pipefail
backend=$1 device=$2 folder=$3
uv=${UV:-uv}
here=$(dirname "$0")

install() { "$uv" pip install --quiet --compile-bytecode --python "$folder/bin/python" "$@"; }
create() { [ -x "$folder/bin/python" ] || "$uv" venv --quiet --no-project --python "$1" "$folder"; }

if [ "$device" = cpu ] && ! command -v micromamba >/dev/null; then
    echo "The CPU environments take Python 3.12, torch and rdma-core from conda-forge. Install micromamba." >&2
    exit 1
fi

case $backend-$device in
megatron-cuda)
    create 3.12
    install --editable '.[agents,llm,lora,mcp,megatron,ray,vision,wandb]' pytest setuptools flash-linear-attention==0.5.1
    if [ "${TRANSFORMER_ENGINE:-1}" != 0 ] &&
        ! install --no-build-isolation 'transformer-engine[pytorch,core-cu13]==2.21.0'; then
        echo "TransformerEngine did not build. It needs nvcc, cuDNN's headers and a C++ compiler." >&2
        echo "To use Megatron's slower torch layers instead, run: TRANSFORMER_ENGINE=0 make backends" >&2
        exit 1
    fi
    ;;
megatron-cpu)
    [ -x "$folder/bin/python" ] ||
        micromamba create --quiet --yes --prefix "$PWD/$folder" --override-channels --channel conda-forge \
            python=3.12 'pytorch=2.13.0=cpu_mkl*' 'torchvision=0.28.0=cpu*'
    install --editable '.[agents,llm,lora,mcp,megatron,ray,vision,wandb]' pytest
    ;;
sglang-cuda)
    # Here and below without the project's pins: SGLang has its own.
    create 3.12
    install --no-config sglang==0.5.23 sglang-router==0.3.2 mooncake-transfer-engine-cuda13==0.3.14
    ;;
sglang-cpu)
    create 3.11
    install --no-config torch==2.13.0
    install --no-config --no-deps --requirements "$here/sglang-cpu.txt"
    cp -R "$here"/sglang-cpu-site/. "$folder/lib/python3.11/site-packages"
    "$here/sglang-cpu-verbs.sh" "$folder"
    ;;
*)
    echo "usage: build.sh megatron|sglang cpu|cuda FOLDER" >&2
    exit 2
    ;;
esac
