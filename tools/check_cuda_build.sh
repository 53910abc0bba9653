#!/usr/bin/env bash
# What can be known of the CUDA build without a GPU. It needs nvcc 13.
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/environments.sh
work=$PWD/build/cuda-check

echo "== Building a wheel with the CUDA library"
copy_sources "$work/source"
# The CPU's library comes from `make build`, so each library is also loaded by the other's torch.
cp --parents build/lib.*/torch_sparsegrad/libtorch_sparsegrad.so "$work/source"
environment torch-2.14.1 torch==2.14.1 'setuptools>=77' ninja numpy
rm -rf "$work/wheel" "$work/installed"
cuda_bin=$ENVS/torch-2.14.1/bin
# Optimising host code takes minutes, and it does not run here. Device code keeps its flags.
printf '#!/bin/sh\nexec %s "$@" -O0\n' "${CXX:-c++}" >"$work/g++"
chmod +x "$work/g++"
PATH=$cuda_bin:$PATH CXX=$work/g++ NVCC_CCBIN=$work/g++ TORCH_SPARSEGRAD_CUDA=1 \
  _TORCH_SPARSEGRAD_HAS_CPU_LIBRARY=1 TORCH_CUDA_ARCH_LIST=${TORCH_CUDA_ARCH_LIST:-9.0} \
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
(cd "$work/installed" && "$PYTHON" -c "
import torch, torch_sparsegrad as tsg
assert tsg.gather(torch.tensor([4, 5]), torch.tensor([1])).tolist() == [5]")
echo "The CUDA build checks passed."
