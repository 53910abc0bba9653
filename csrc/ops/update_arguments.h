// Checks on the arguments that every kind of update has.
#pragma once

#include "lookup/rules.h"
#include "ops/writes.h"

namespace tsg {

// Starts an update of this parameter, with the rule's settings still unset.
Update read_parameter(Writes& writes, Name name, const Tensor& parameter, const Rule& rule);

// A slot has its parameter's sum type, and its shape or its first dimension.
Matrix read_slot(Writes& writes, Name name, const Tensor& slot, const Tensor& parameter, Per per);

// `values` has one number for each of the settings, in their order.
void set_in_order(Settings& settings, const double* values);

// A gradient has its parameter's type or its sum type.
void require_gradient_type(Name name, const Tensor& grad, const Tensor& parameter);

}  // namespace tsg
