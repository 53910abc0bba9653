#!/usr/bin/env bash
# Compiles the ops, for both devices, against the headers of the oldest torch that is supported.
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/environments.sh
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

environment torch-2.11-headers --no-deps torch==2.11.0
# Only csrc/ops includes torch, so the rest, and nvcc's part, are the same for every version.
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
echo "The ops compile against torch 2.11's headers."
