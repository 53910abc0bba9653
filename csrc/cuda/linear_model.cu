#include "index/linear_model.h"
#include "launch.h"

namespace tsg {
namespace {

template <class Id>
void sum_each_bag(const Context& context, const CompactIndex& index, const float* rows,
                  const Bags& bags, const Id* ids, float* out, int64_t* missed) {
  for_each(context, bags.num_bags, [=] TSG_HOST_DEVICE(int64_t bag) {
    if (!sum_linear_bag(index, rows, bags, ids, bag, out)) {
      atomic_max(missed, 1);
    }
  });
}

}  // namespace

void sum_linear_model(const Context& context, const CompactIndex& index, const float* rows,
                      const Bags& bags, float* out, int64_t* missed) {
  bags.ids.typed(
      [&](const auto* ids) { sum_each_bag(context, index, rows, bags, ids, out, missed); });
}

}  // namespace tsg
