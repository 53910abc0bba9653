// The sink that applies an optimizer's rule to each summed row while it is in registers.
#pragma once

#include "cuda/sum_bags.h"
#include "lookup/rules.h"

namespace tsg {

// Each call takes kPack neighbouring elements of a row.
template <class T, int kPack, class Formula>
struct UpdateSink {
  using S = Sum<T>;
  using Sums = Pack<S, kPack>;
  static constexpr bool kReduces = kReducesRow<Formula>;
  static constexpr int kSlots = kSlotCount<Formula>;
  static constexpr int kElementSlots = kElementSlotCount<Formula>;

  Formula formula;
  WeightRounding<T, Formula> round;
  Matrix table;
  Matrix slots[kMaxSlots];

  __device__ Pack<Cell<S>, kPack> load(int64_t row, int64_t pack, const Sums& gradient) const {
    const Pack<T, kPack> weights = pack_at<T, kPack>(table, row, pack);
    Sums state[kMaxSlots] = {};
    for (int slot = 0; slot < kElementSlots; ++slot) {
      state[slot] = pack_at<S, kPack>(slots[slot], row, pack);
    }
    Pack<Cell<S>, kPack> cells;
    for (int c = 0; c < kPack; ++c) {
      cells.values[c] = {
          S(weights.values[c]), gradient.values[c], {state[0].values[c], state[1].values[c]}};
    }
    return cells;
  }

  __device__ S measure(int64_t row, int64_t pack, const Sums& gradient) const {
    const Pack<Cell<S>, kPack> cells = load(row, pack, gradient);
    S total = 0;
    for (int c = 0; c < kPack; ++c) {
      total += formula.measure(cells.values[c]);
    }
    return total;
  }

  // Updates the row's per-row state from `total`, the sum of its measures, and returns the row's
  // factor. Only one thread may call this for a row.
  __device__ S settle(int64_t row, S total) const {
    S state[kMaxSlots] = {};
    for (int slot = kElementSlots; slot < kSlots; ++slot) {
      state[slot] = *slots[slot].template row<S>(row);
    }
    const S factor = formula.settle(total, state);
    for (int slot = kElementSlots; slot < kSlots; ++slot) {
      *slots[slot].template row<S>(row) = state[slot];
    }
    return factor;
  }

  __device__ void operator()(int64_t row, int64_t pack, const Sums& gradient,
                             [[maybe_unused]] S factor = 0) const {
    Pack<Cell<S>, kPack> cells = load(row, pack, gradient);
    Pack<T, kPack> weights;
    Sums state[kMaxSlots];
    for (int c = 0; c < kPack; ++c) {
      Cell<S>& cell = cells.values[c];
      if constexpr (kReduces) {
        formula.update(cell, factor);
      } else {
        formula.update(cell);
      }
      weights.values[c] = round(cell.weight, row * table.width + pack * kPack + c);
      state[0].values[c] = cell.state[0];
      state[1].values[c] = cell.state[1];
    }
    pack_at<T, kPack>(table, row, pack) = weights;
    for (int slot = 0; slot < kElementSlots; ++slot) {
      pack_at<S, kPack>(slots[slot], row, pack) = state[slot];
    }
  }
};

// The sum over each run of 2^lane_bits lanes. The whole warp must call it.
template <class S>
__device__ S sum_over_lanes(S value, int lane_bits) {
  for (int distance = (1 << lane_bits) / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(Team::kAllLanes, value, distance);
  }
  return value;
}

// Like `pool_into`, for a rule that reduces over each row. The lanes of a row add up their measures
// by shuffles, so the whole warp must run even where some of its rows lie past the end. A lane
// keeps the sums of its first pack, which is its only pack up to a width of 32 packs. Any further
// packs are summed twice: to measure, and to update.
template <class Source, int kPack, class Sink>
void reduce_into(const Context& context, const Pooling& pooling, const Sink& sink) {
  const int64_t packs = pooling.source.width / kPack;
  if (packs == 0) {
    return;
  }
  const BagSummer<Source, kPack> summer(pooling);
  const Indices targets = pooling.targets;
  const int64_t* live_bags = pooling.live_bags;
  const int bits = lane_bits_for(packs);
  const int64_t warps = divide_up(pooling.bags.num_bags, kWarp >> bits);
  for_each_lane(context, warps, lane_bits_for(kWarp), [=] __device__(int64_t warp, int lane) {
    using S = Sum<Source>;
    const int64_t bag = warp * (kWarp >> bits) + (lane >> bits);
    const bool live = bag < (live_bags != nullptr ? *live_bags : summer.bags.num_bags);
    const int64_t row = live ? targets.or_position(bag) : 0;
    const Stride own_packs{lane & ((1 << bits) - 1), live ? packs : 0, 1 << bits};
    Pack<S, kPack> first_sums = {};
    S total = 0;
    for (const int64_t pack : own_packs) {
      const Pack<S, kPack> sums = summer.sum_bag(bag, pack);
      first_sums = pack == own_packs.first ? sums : first_sums;
      total += sink.measure(row, pack, sums);
    }
    total = sum_over_lanes(total, bits);
    const bool leads = live && own_packs.first == 0;
    const S factor = sum_over_lanes(leads ? sink.settle(row, total) : S{0}, bits);
    for (const int64_t pack : own_packs) {
      sink(row, pack, pack == own_packs.first ? first_sums : summer.sum_bag(bag, pack), factor);
    }
  });
}

template <class T, class Formula>
void update_rows(const Context& context, const Pooling& pooling, const Update& update,
                 const Formula& formula, const BeforeUpdate& before = nullptr) {
  if (before) {
    before(0, pooling.bags.num_bags);
  }
  // Only the slots that are shaped like the table are read in packs.
  const auto packed = [&](int slot) {
    return slot < kElementSlotCount<Formula> ? update.slots[slot] : update.table;
  };
  with_pack({pooling.source, update.table, packed(0), packed(1)}, [&]<int kPack>() {
    const UpdateSink<T, kPack, Formula> sink{formula,
                                             WeightRounding<T, Formula>(update.settings),
                                             update.table,
                                             {update.slots[0], update.slots[1]}};
    const auto run = [&]<class Source>() {
      if constexpr (kReducesRow<Formula>) {
        reduce_into<Source, kPack>(context, pooling, sink);
      } else {
        pool_into<Source, kPack>(context, pooling, sink);
      }
    };
    if (pooling.source.dtype == update.table.dtype) {
      run.template operator()<T>();
    } else {
      run.template operator()<Sum<T>>();
    }
  });
}

}  // namespace tsg
