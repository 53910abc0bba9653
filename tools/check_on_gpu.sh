#!/usr/bin/env bash
# Builds, tests and times the CUDA kernels on one GPU, with no network.
#
#   tools/check_on_gpu.sh FOLDER [build] [smoke] [benchmark] [tests] [ranks] [sanitizer] [kernels]
#
# By default it runs them all. Each stage stops within 8 minutes, and each of its parts writes a log
# and a line of FOLDER/summary.txt as it ends. It needs a CUDA torch, its nvcc, ninja, pytest,
# hypothesis and NumPy. DEVICE=cpu rehearses the stages without a GPU.
set -uo pipefail
STAGES=(build smoke benchmark tests ranks sanitizer kernels)
[ $# -ge 1 ] || { sed -n 's/^#   /usage: /p' "$0" >&2; exit 2; }
for stage in "${@:2}"; do
  [[ " ${STAGES[*]} " == *" $stage "* ]] || { echo "$stage is not among ${STAGES[*]}" >&2; exit 2; }
done
mkdir -p "$1" && results=$(cd "$1" && pwd) || exit 2
cd "$(dirname "$0")/.."
PYTHON=${PYTHON:-python3} DEVICE=${DEVICE:-cuda} JOBS=${JOBS:-$(nproc)}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
this_run=$(mktemp)
trap 'rm -f "$this_run"' EXIT

report() { echo "$*" | tee -a "$results/summary.txt" "$this_run"; }

# part NAME COMMAND...
part() {
  local name=$stage-$1 left=$((deadline - SECONDS)) status=0
  local log=$results/$name.log
  [ "$left" -gt 0 ] || { report "UNFINISHED $name: the stage had no time left"; return; }
  timeout --kill-after=10 "$left" "${@:2}" >"$log" 2>&1 || status=$?
  case $status in
    0) report "passed $name" ;;
    5) report "skipped $name: it has no test for this device" ;;
    124) report "UNFINISHED $name: the stage ran out of time" ;;
    *) report "FAILED $name: status $status" ;;
  esac
  sed -n "s/^SKIPPED /skipped in $name: /p; s/.* is not installed, so it is left out/skipped in $name: &/p" \
    "$log" | sort -u | while read -r line; do report "$line"; done
}

# The same, beside at most LIMIT - 1 others: beside LIMIT NAME COMMAND...
beside() {
  while [ "$(jobs -rp | wc -l)" -ge "$1" ]; do wait -n; done
  OMP_NUM_THREADS=2 part "${@:2}" &
}

pytest=("$PYTHON" -m pytest -q -rfEs -p no:cacheprovider --device "$DEVICE"
  -m "not slow and not toolchain and not cpu_only")
calls=("$PYTHON" tests/generated_calls.py --device "$DEVICE")
mapfile -t rank_files < <(grep -l 'on_ranks' tests/test_*.py tests/*/test_*.py)

stage_build() {
  local cuda=0
  [ "$DEVICE" = cpu ] || cuda=1
  part libraries env TORCH_SPARSEGRAD_CUDA=$cuda "$PYTHON" setup.py build_ext --inplace
}

stage_smoke() {
  part machine "$PYTHON" -m torch.utils.collect_env
  beside "$JOBS" deferred-errors "${pytest[@]}" tests/cuda/test_deferred_errors.py
  for share in 0 1 2 3; do
    beside "$JOBS" "ops-$share" "${calls[@]}" --suite cuda --share "$share" 4
  done
}

# The figures that matter most come first.
stage_benchmark() {
  local run=("$PYTHON" benchmarks/run.py --device "$DEVICE")
  part models "${run[@]}" card --only criteo features dlrm
  part hash-stacks "${run[@]}" kinds
  part tables "${run[@]}" card --only wide onehot pooled uniform
  part ftrl "${run[@]}" ftrl lookup --only wide onehot pooled uniform
  part large-batches "${run[@]}" card --batch-scale 8 --only criteo dlrm pooled
}

# A bad address ends its process's use of the card, so each file has a process.
stage_tests() {
  for file in $(ls -S tests/test_*.py tests/*/test_*.py); do
    if [[ " ${rank_files[*]} " != *" $file "* ]]; then
      beside "$JOBS" "$(basename "$file" .py)" "${pytest[@]}" "$file"
    fi
  done
}

stage_ranks() {
  local backends=(gloo)
  if timeout 60 "$PYTHON" tests/ranks.py nccl >"$results/ranks-nccl-probe.log" 2>&1; then
    backends+=(nccl cpu:gloo,cuda:nccl)
  else
    report "skipped ranks over NCCL: it does not start on these cards; see ranks-nccl-probe.log"
  fi
  for backend in "${backends[@]}"; do
    for file in "${rank_files[@]}"; do
      beside $(((JOBS + 2) / 3)) "${backend//[:,]/-}-$(basename "$file" .py)" \
        env TEST_BACKEND="$backend" "${pytest[@]}" "$file"
    done
  done
}

stage_sanitizer() {
  command -v compute-sanitizer >/dev/null ||
    { report "skipped sanitizer: compute-sanitizer is not on PATH"; return; }
  for tool in memcheck racecheck synccheck initcheck; do
    local options=(--kernel-name kns=run_kernel --kernel-name kns=cub)
    # It must see torch's kernels write the inputs. A struct's padding is copied, but never read.
    [ $tool != initcheck ] || options=(--check-api-memory-access no)
    # Without torch's cache, each allocation has bounds of its own.
    local sanitize=(env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$tool"
      --error-exitcode 1 --report-api-errors no "${options[@]}")
    for share in 0 1 2; do
      beside "$JOBS" "$tool-$share" "${sanitize[@]}" "${calls[@]}" --suite sanitizer --share $share 3
    done
    beside "$JOBS" "$tool-deferred" "${sanitize[@]}" "${pytest[@]}" tests/cuda/test_deferred_errors.py \
      -k "bad_id or bad_offsets or hash"
  done
}

# The registers, spills and inner loops for this card's architecture.
stage_kernels() {
  local architecture=sm_90
  [ "$DEVICE" = cpu ] ||
    architecture=$("$PYTHON" -c "import torch; print('sm_%d%d' % torch.cuda.get_device_capability())")
  part machine-code "$PYTHON" tools/cuda_kernels.py --architecture "$architecture"
}

[ $# -gt 1 ] && chosen=("${@:2}") || chosen=("${STAGES[@]}")
for stage in "${chosen[@]}"; do
  deadline=$((SECONDS + 465))
  "stage_$stage"
  wait
  if grep -q '^[A-Z]* build-' "$this_run"; then
    report "skipped the later stages, as nothing was built"
    break
  fi
done

count() { grep -c "^$1" "$this_run"; }
echo "$(count passed) passed, $(count FAILED) failed, $(count UNFINISHED) unfinished and" \
  "$(count skipped) skipped, in $SECONDS s. $results/summary.txt lists them."
! grep -q '^\(FAILED\|UNFINISHED\)' "$this_run"
