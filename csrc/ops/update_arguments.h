// Checks on the arguments that every kind of update has.
#pragma once

#include "lookup/rules.h"
#include "ops/writes.h"

namespace tsg {

// Starts an update of this parameter, with the rule's settings still unset.
Update read_parameter(Writes& writes, Name name, const Tensor& parameter, const Rule& rule);

// Checks and views a slot. It must have the parameter's sum type, and the parameter's shape, or
// only its first dimension for a per-row slot.
Matrix read_slot(Writes& writes, Name name, const Tensor& slot, const Tensor& parameter, Per per);

// `values` has one number for each of the settings, in their order.
void set_in_order(Settings& settings, const double* values);

// Checks that the gradient has the parameter's type or its sum type.
void require_gradient_type(Name name, const Tensor& grad, const Tensor& parameter);

}  // namespace tsg
