// The sink that applies an optimizer's rule to each summed row while it is in registers.
#include "cuda/sum_bags.h"

namespace tsg {
namespace {

template <class T, int kPack, class Rule>
struct UpdateSink {
  using S = Sum<T>;

  Rule rule;
  Matrix table;
  Matrix first_slot;
  Matrix second_slot;

  __device__ void operator()(int64_t row, int64_t pack, const Pack<S, kPack>& gradient) const {
    Pack<T, kPack> weights = pack_at<T, kPack>(table, row, pack);
    Pack<S, kPack> first = pack_at<S, kPack>(first_slot, row, pack);
    Pack<S, kPack> second = {};
    if constexpr (Rule::kSlots == 2) {
      second = pack_at<S, kPack>(second_slot, row, pack);
    }
    for (int c = 0; c < kPack; ++c) {
      const S weight =
          rule(S(weights.values[c]), gradient.values[c], first.values[c], second.values[c]);
      weights.values[c] = rule.template store<T>(weight, row * table.width + pack * kPack + c);
    }
    pack_at<T, kPack>(table, row, pack) = weights;
    pack_at<S, kPack>(first_slot, row, pack) = first;
    if constexpr (Rule::kSlots == 2) {
      pack_at<S, kPack>(second_slot, row, pack) = second;
    }
  }
};

template <class T, class Rule>
void update_with(const Context& context, const Pooling& pooling, const Update& update,
                 const Rule& rule) {
  const Matrix& second_slot = Rule::kSlots == 2 ? update.second_slot : update.first_slot;
  with_pack({pooling.source, update.table, update.first_slot, second_slot}, [&]<int kPack>() {
    const UpdateSink<T, kPack, Rule> sink{rule, update.table, update.first_slot, second_slot};
    if (pooling.source.dtype == update.table.dtype) {
      pool_into<T, kPack>(context, pooling, sink);
    } else {
      pool_into<Sum<T>, kPack>(context, pooling, sink);
    }
  });
}

}  // namespace

void update_rows(const Context& context, const Pooling& pooling, const Update& update) {
  with_rule_for(update,
                [&]<class T>(const auto& rule) { update_with<T>(context, pooling, update, rule); });
}

}  // namespace tsg
