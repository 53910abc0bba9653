#include "ops/update_arguments.h"

namespace tsg {

Update read_parameter(Writes& writes, Name name, const Tensor& parameter, const Rule& rule) {
  Update update{writes.target(name, parameter), {}, Settings(rule.settings)};
  require_float(name, parameter);
  update.settings.width = update.table.width;
  update.settings.dtype = update.table.dtype;
  return update;
}

Matrix read_slot(Writes& writes, Name name, const Tensor& slot, const Tensor& parameter, Per per) {
  const Matrix matrix = writes.target(name, slot);
  require_type(name, slot, sum_type(parameter.scalar_type()));
  Shape shape = shape_of(parameter);
  shape.resize(per == Per::kRow ? smaller<size_t>(shape.size(), 1) : shape.size());
  require_shape(name, slot, shape);
  return matrix;
}

void set_in_order(Settings& settings, const double* values) {
  for (Settings::Entry& entry : settings.entries) {
    entry.value = *values++;
  }
}

void require_gradient_type(Name name, const Tensor& grad, const Tensor& parameter) {
  if (grad.scalar_type() != sum_type(parameter.scalar_type())) {
    require_type(name, grad, parameter.scalar_type());
  }
}

}  // namespace tsg
