#!/usr/bin/env bash
# What can be known of the CUDA build without a GPU. It needs nvcc 13.
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/environments.sh
work=$PWD/build/cuda-check

environment torch-2.14.1 torch==2.14.1 'setuptools>=77' ninja numpy
environment torch-2.13.0 torch==2.13.0 numpy
environment torch-2.11-headers --no-deps torch==2.11.0

echo "== Building a wheel with the CUDA library"
copy_sources "$work/source"
rm -rf "$work/wheel" "$work/installed"
cuda_bin=$ENVS/torch-2.14.1/bin
# Optimising host code takes minutes, and `make build` does it. Device code keeps its flags.
printf '#!/bin/sh\nexec %s "$@" -O0\n' "${CXX:-c++}" >"$work/g++"
chmod +x "$work/g++"
PATH=$cuda_bin:$PATH CXX=$work/g++ NVCC_CCBIN=$work/g++ TORCH_SPARSEGRAD_CUDA=1 \
  TORCH_CUDA_ARCH_LIST=${TORCH_CUDA_ARCH_LIST:-9.0} \
  python -m pip wheel --quiet --no-deps --no-build-isolation -w "$work/wheel" "$work/source"
"$cuda_bin/python" -m zipfile -e "$work"/wheel/*.whl "$work/installed"

echo "== It loads, and every op has a CUDA kernel in it"
(cd "$work/installed" && "$cuda_bin/python" - <<'PYTHON'
import torch
import torch_sparsegrad

names = [n for n in torch._C._dispatch_get_all_op_names() if n.startswith("torch_sparsegrad::")]
tables = {name: torch._C._dispatch_dump(name).splitlines() for name in names}
missing = [
    name
    for name, lines in tables.items()
    if not any(line.startswith("CUDA:") and "csrc/ops" in line for line in lines)
]
assert names and not missing, f"no CUDA kernel for {missing}"
print(len(names), "ops have one")
PYTHON
)

echo "== The same wheel works under the development torch"
(cd "$work/installed" && "$ENVS/torch-2.13.0/bin/python" -c "
import torch, torch_sparsegrad as tsg
assert tsg.gather(torch.tensor([4, 5]), torch.tensor([1])).tolist() == [5]")

echo "== The sources compile against torch 2.11's headers"
# Only csrc/ops includes torch, so nvcc's part of the build above is the same for every version.
headers=$(echo "$ENVS"/torch-2.11-headers/lib/python*/site-packages/torch/include)
if grep -rl '#include <torch' csrc | grep -v '^csrc/ops/'; then
  echo "only csrc/ops may include torch" >&2
  exit 1
fi
cp tests/native/precompiled.h "$work"
for device in -UUSE_CUDA -DUSE_CUDA; do
  compile=("${CXX:-c++}" -std=c++20 "$device" -fvisibility=hidden -Icsrc -isystem "$headers"
    -DTORCH_TARGET_VERSION=0x020b000000000000)
  "${compile[@]}" -x c++-header "$work/precompiled.h"
  printf '%s\n' csrc/ops/*.cpp |
    xargs -P 2 -n 1 "${compile[@]}" -fsyntax-only -include "$work/precompiled.h"
done
echo "The CUDA build checks passed."
