#!/usr/bin/env bash
# Give Mooncake, which carries the prefill/decode split's cache, the RDMA libraries that it links even for TCP:
# sglang-cpu-verbs.sh FOLDER
set -euo pipefail
folder=$1

"$folder/bin/python" -c 'import mooncake.engine' 2>/dev/null && exit
prefix=$(mktemp -d)
trap 'rm -rf "$prefix"' EXIT
micromamba create --quiet --yes --prefix "$prefix/verbs" --override-channels --channel conda-forge rdma-core
cp -L "$prefix"/verbs/lib/{libibverbs.so.1,libnl-3.so.200,libnl-route-3.so.200} \
    "$folder"/lib/python3.11/site-packages/mooncake_transfer_engine_non_cuda.libs
"$folder/bin/python" -c 'import mooncake.engine'
