#!/usr/bin/env bash
# Builds, tests and times the CUDA kernels on this machine's GPU, with no network. It needs a CUDA
# torch, its nvcc, pytest, hypothesis and NumPy. Each step runs even if one before it failed.
set -uo pipefail
cd "$(dirname "$0")/.."
PYTHON=${PYTHON:-python3}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
failed=()

step() {
  echo "== $1 (at $SECONDS s)"
  "${@:2}" || failed+=("$1")
}

"$PYTHON" -c "import torch; print(torch.__version__, torch.cuda.get_device_name())" || exit 1
TORCH_SPARSEGRAD_CUDA=1 "$PYTHON" setup.py --quiet build_ext --inplace || exit 1

step tests "$PYTHON" -m pytest -q --device cuda -m "not slow and not toolchain and not cpu_only" \
  --ignore tests/test_examples.py

if command -v compute-sanitizer >/dev/null; then
  for tool in memcheck racecheck; do
    # Without torch's cache, each allocation has bounds of its own.
    step "$tool" env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$tool" \
      --error-exitcode 1 --report-api-errors no --kernel-name kns=run_kernel \
      "$PYTHON" tests/generated_calls.py --device cuda --suite cuda embedding_bag _ftrl_ ragged_softmax
  done
else
  failed+=("compute-sanitizer, which is not on PATH")
fi

for scale in 1 8; do
  step "benchmark x$scale" "$PYTHON" benchmarks/run.py ftrl lookup --device cuda --batch-scale "$scale" \
    --only wide onehot pooled uniform
done

[ ${#failed[@]} -eq 0 ] || { printf 'Failed: %s\n' "${failed[@]}"; exit 1; }
echo "Everything passed in $SECONDS s."
