#!/usr/bin/env bash
# Compiles the ops, for both devices, against the headers of the oldest torch that is supported.
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/environments.sh

environment torch-2.11-headers --no-deps torch==2.11.0
# Only csrc/ops and csrc/serving include torch, so the rest, and nvcc's part, are the same for every version.
if grep -rl '#include <torch' csrc | grep -Ev '^csrc/(ops|serving)/'; then
  echo "only csrc/ops and csrc/serving may include torch" >&2
  exit 1
fi
make -s -f tests/native/build.mk PYTHON="$ENVS/torch-2.11-headers/bin/python" ops-syntax
echo "The ops compile against torch 2.11's headers."
