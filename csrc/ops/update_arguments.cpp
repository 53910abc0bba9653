#include "ops/update_arguments.h"

#include <cfloat>

namespace tsg {
namespace {

// Half the largest number, as some settings are doubled.
double largest_setting(DType dtype) {
  return (dtype == DType::kFloat64 ? DBL_MAX : FLT_MAX) / 2;
}

void require_setting(const char* name, double value, DType dtype) {
  require(value >= 0 && value <= largest_setting(dtype), name, " is ", value,
          ", but must be finite and at least 0");
}

}  // namespace

void check_settings(const FtrlSettings& settings, const FtrlNames& names, DType dtype) {
  require_setting(names.lr, settings.lr, dtype);
  require(settings.multiply_linear_by_lr || 1 / settings.lr <= largest_setting(dtype), names.lr,
          " is ", settings.lr, ", but FTRL divides by it unless ", names.multiply_linear_by_lr,
          " is set");
  require(settings.lr_power <= 0 && -settings.lr_power <= largest_setting(dtype), names.lr_power,
          " is ", settings.lr_power, ", but must be finite and at most 0");
  require_setting(names.l1, settings.l1, dtype);
  require_setting(names.l2, settings.l2, dtype);
  require_setting("l2_shrinkage", settings.l2_shrinkage, dtype);
  require_setting("beta", settings.beta, dtype);
  require(settings.clip_min <= settings.clip_max && settings.clip_min < HUGE_VAL &&
              settings.clip_max > -HUGE_VAL,
          "clip_weight_min is ", settings.clip_min, " and clip_weight_max is ", settings.clip_max,
          ", but no weight lies between them");
}

void check_settings(const AdagradSettings& settings, DType dtype) {
  require_setting("lr", settings.lr, dtype);
  require_setting("lr_decay", settings.lr_decay, dtype);
  require_setting("weight_decay", settings.weight_decay, dtype);
  require_setting("eps", settings.eps, dtype);
}

Matrix read_parameter(Writes& writes, Name name, const Tensor& parameter) {
  const Matrix matrix = writes.target(name, parameter);
  require_float(name, parameter);
  return matrix;
}

Matrix read_slot(Writes& writes, Name name, const Tensor& slot, const Tensor& parameter) {
  const Matrix matrix = writes.target(name, slot);
  require_type(name, slot, sum_type(parameter.scalar_type()));
  require_shape(name, slot, shape_of(parameter));
  return matrix;
}

void require_gradient_type(Name name, const Tensor& grad, const Tensor& parameter) {
  if (grad.scalar_type() != sum_type(parameter.scalar_type())) {
    require_type(name, grad, parameter.scalar_type());
  }
}

}  // namespace tsg
