#include "kernels/device.h"
#include "kernels/linear_model.h"
#include "launch.h"

namespace tsg {
namespace {

template <class Id>
void sum_each_bag(const Context& context, const CompactIndex& index, const float* rows,
                  const Bags& bags, const Id* ids, float* out, int64_t* fault) {
  for_each(context, bags.num_bags, [=] TSG_HOST_DEVICE(int64_t bag) {
    if (!sum_linear_bag(index, rows, bags, ids, bag, out)) {
      atomic_max(fault, 1);
    }
  });
}

}  // namespace

bool sum_linear_model(const Context& context, const CompactIndex& index, const float* rows,
                      const Bags& bags, float* out) {
  const auto fault = zeroed<int64_t>(context, 1);
  bags.ids.typed(
      [&](const auto* ids) { sum_each_bag(context, index, rows, bags, ids, out, fault.get()); });
  return read_value(context, fault.get()) == 0;
}

}  // namespace tsg
