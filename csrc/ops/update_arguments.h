// Checks on an optimizer's settings and state.
#pragma once

#include "kernels/pool.h"
#include "ops/writes.h"

namespace tsg {

// The optimizer and the SparseCore op call the same settings by different names.
struct FtrlNames {
  const char* lr;
  const char* lr_power;
  const char* l1;
  const char* l2;
  const char* multiply_linear_by_lr;
};

void check_settings(const FtrlSettings& settings, const FtrlNames& names, DType dtype);
void check_settings(const AdagradSettings& settings, DType dtype);

Matrix read_parameter(Writes& writes, Name name, const Tensor& parameter);

// A slot is shaped like its parameter, and has its sum type.
Matrix read_slot(Writes& writes, Name name, const Tensor& slot, const Tensor& parameter);

// A gradient has its parameter's type or its sum type.
void require_gradient_type(Name name, const Tensor& grad, const Tensor& parameter);

}  // namespace tsg
