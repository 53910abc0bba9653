#!/usr/bin/env bash
# Builds one wheel, and runs the tests on it under the oldest, the pinned and the newest torch.
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/environments.sh
work=$PWD/build/versions-check
export OMP_WAIT_POLICY=passive # a spinning OpenMP thread would take the other worker's core

copy_sources "$work/source"
rm -rf "$work/wheel"
"$PYTHON" -m pip wheel --quiet --no-deps --no-build-isolation -w "$work/wheel" "$work/source"
rm -r "$work/source/torch_sparsegrad" "$work/source/build" # only the wheel can be imported now

failed=()
for version in ${VERSIONS:-2.11.0 2.13.0 newest}; do
  echo "== torch $version"
  requirement=torch==$version
  [ "$version" != newest ] || requirement=torch
  environment "torch-$version" --upgrade "$requirement" -r requirements/examples.txt -r requirements/test.txt
  environment "torch-$version" --force-reinstall --no-deps "$work"/wheel/*.whl
  (cd "$work/source" && PATH=$ENVS/torch-$version/bin:$PATH && python -c "import torch; print(torch.__version__)" &&
    python -m pytest -q -n 2 --dist loadfile --no-loadscope-reorder --ignore tests/cuda/test_cuda_on_host.py) ||
    failed+=("$version")
done
[ ${#failed[@]} = 0 ] || { echo "The tests failed under torch ${failed[*]}" >&2; exit 1; }
