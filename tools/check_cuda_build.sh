#!/usr/bin/env bash
# What can be known of build_cuda_wheel.sh's wheel without a GPU.
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/environments.sh
work=$PWD/build/cuda-check
cuda_bin=$ENVS/torch-2.14.1/bin

rm -rf "$work/installed"
"$cuda_bin/python" -m zipfile -e "$work"/wheel/*.whl "$work/installed"
# The CPU's library comes from `make build`, so each library is also loaded by the other's torch.
cp torch_sparsegrad/libtorch_sparsegrad.so "$work/installed/torch_sparsegrad"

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

echo "== The pooling kernels keep to their registers"
"$PYTHON" tools/cuda_kernels.py pool
echo "The CUDA build checks passed."
