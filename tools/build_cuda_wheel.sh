#!/usr/bin/env bash
# Builds the CUDA library into a wheel, for check_cuda_build.sh. It needs nvcc 13, and no GPU.
set -euo pipefail
cd "$(dirname "$0")/.."
source tools/environments.sh
work=$PWD/build/cuda-check

copy_sources "$work/source"
environment torch-2.14.1 torch==2.14.1 'setuptools>=77' ninja numpy
rm -rf "$work/wheel"
cuda_bin=$ENVS/torch-2.14.1/bin
# Optimising host code takes minutes, and it does not run here. Device code keeps its flags.
printf '#!/bin/sh\nexec %s "$@" -O0\n' "${CXX:-c++}" >"$work/g++"
chmod +x "$work/g++"
PATH=$cuda_bin:$PATH CXX=$work/g++ NVCC_CCBIN=$work/g++ TORCH_SPARSEGRAD_CUDA=1 \
  _TORCH_SPARSEGRAD_CUDA_ALONE=1 TORCH_CUDA_ARCH_LIST=${TORCH_CUDA_ARCH_LIST:-9.0} \
  python -m pip wheel --quiet --no-deps --no-build-isolation -w "$work/wheel" "$work/source"
