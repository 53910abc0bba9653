// The sink that applies an optimizer's rule to each summed row while it is in the cache.
#pragma once

#include "cpu/isa.h"
#include "cpu/prefetch.h"
#include "cpu/registers.h"
#include "cpu/tiles.h"
#include "lookup/rules.h"

namespace tsg {

inline constexpr int64_t kLinesAhead = 32;  // in each of the table and its slots
inline constexpr int64_t kBurst = 8;        // rows whose first lines are fetched together
inline constexpr int64_t kBurstRowsAhead = 16;
inline constexpr int64_t kUpdateCost = 8;  // the cost of updating a row, in entries summed
inline constexpr int64_t kNarrow = 8;      // rows below this width do not fill a vector

// A rule that reduces over the row takes two passes over a block: kMeasure, and then kUpdate. A row
// of one element needs no total from other columns, so kOneColumn does both at once.
enum class Pass : uint8_t { kMeasure, kUpdate, kOneColumn };

// Sums the values in an order that does not depend on the vector width, so that every instruction
// set gives the same bits.
template <class S>
S sum_in_fixed_order(const S* values, int64_t count) {
  using Four = typename VectorOf<S, 4>::Type;
  Four low = {};
  Four high = {};
  int64_t i = 0;
  for (; i + 8 <= count; i += 8) {
    Four loaded[2];
    memcpy(loaded, values + i, sizeof(loaded));
    low += loaded[0];
    high += loaded[1];
  }
  low += high;
  S total = (low[0] + low[2]) + (low[1] + low[3]);
  for (; i < count; ++i) {
    total += values[i];
  }
  return total;
}

// Applies a rule to blocks of rows. Each pass takes a block's `gradients`, and one number for each
// of its rows in `by_row`. The measuring pass adds the row's total to that number, and the updating
// pass reads the row's factor from it.
template <class T, class Formula>
struct RowUpdater {
  using S = Sum<T>;
  static constexpr bool kReduces = kReducesRow<Formula>;
  static constexpr int kSlots = kSlotCount<Formula>;
  static constexpr int kElementSlots = kElementSlotCount<Formula>;

  template <Pass kPass>
  static constexpr int kSlotsIn = kPass == Pass::kOneColumn ? kSlots : kElementSlots;

  Formula formula;
  WeightRounding<T, Formula> round;
  Matrix table;
  std::array<Matrix, kMaxSlots> slots;
  Indices targets;
  int64_t last_bag;

  int64_t row_ahead(int64_t bag, int64_t distance) const {
    return targets.or_position(smaller(bag + distance, last_bag));
  }

  RowPrefetcher slot_prefetcher(int slot, const Block& block) const {
    return slot < kElementSlots ? RowPrefetcher(slots[slot], block.first_column, block.columns)
                                : RowPrefetcher(slots[slot], 0, 1);
  }

  // Prefetches the first cache line of `count` rows in one burst, so that their page-table walks
  // overlap. In a large table, every row needs such a walk.
  void fetch_first_lines(const Block& block, int64_t first_bag, int64_t count) const {
    const RowPrefetcher weights_ahead(table, block.first_column, block.columns);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t row = row_ahead(first_bag, i);
      weights_ahead.fetch_first_line(row);
#pragma GCC unroll kMaxSlots
      for (int slot = 0; slot < kSlots; ++slot) {
        slot_prefetcher(slot, block).fetch_first_line(row);
      }
    }
  }

  // Applies the formula to one element, and returns its measure or its new weight. The element's
  // state is `first[at]` and `second[at]`. This is a function of its own because a Cell declared in
  // a loop's body would keep the loop from vectorising.
  template <Pass kPass>
  S visit(S weight, S gradient, S* first, S* second, int64_t at, [[maybe_unused]] S factor) const {
    constexpr int kUsed = kSlotsIn<kPass>;
    Cell<S> cell{weight, gradient, {kUsed > 0 ? first[at] : 0, kUsed > 1 ? second[at] : 0}};
    if constexpr (kPass == Pass::kMeasure) {
      return formula.measure(cell);
    } else if constexpr (!kReduces) {
      formula.update(cell);
    } else if constexpr (kPass == Pass::kOneColumn) {
      formula.update(cell, formula.settle(formula.measure(cell), cell.state));
    } else {
      formula.update(cell, factor);
    }
    if constexpr (kUsed > 0) {
      first[at] = cell.state[0];
    }
    if constexpr (kUsed > 1) {
      second[at] = cell.state[1];
    }
    return cell.weight;
  }

  // The pass for wide, contiguous rows. It vectorises along each row.
  template <Pass kPass>
  void pass_wide(const Block& block, const S* gradients, S* by_row) const {
    constexpr bool kFetches = kPass == Pass::kMeasure || !kReduces;
    const int64_t columns = block.columns;
    const RowPrefetcher weights_ahead(table, block.first_column, columns);
    const RowPrefetcher first_ahead = slot_prefetcher(0, block);
    const RowPrefetcher second_ahead = slot_prefetcher(1, block);
    const int64_t distance = prefetch_distance(columns * sizeof(S), kLinesAhead);
    const bool more_lines = weights_ahead.has_more_lines() ||
                            (kElementSlots > 0 && first_ahead.has_more_lines()) ||
                            (kElementSlots > 1 && second_ahead.has_more_lines());
    for (int64_t i = 0; i < block.bags; ++i, gradients += columns) {
      if (kFetches && i % kBurst == 0) {
        fetch_first_lines(block, block.first_bag + i + kBurstRowsAhead, kBurst);
      }
      if (kFetches && more_lines) {
        const int64_t upcoming = row_ahead(block.first_bag + i, distance);
        weights_ahead.fetch<kMaxColumns * sizeof(T)>(upcoming);
        if constexpr (kElementSlots > 0) {
          first_ahead.fetch<kMaxColumns * sizeof(S)>(upcoming);
        }
        if constexpr (kElementSlots > 1) {
          second_ahead.fetch<kMaxColumns * sizeof(S)>(upcoming);
        }
      }
      const int64_t row = targets.or_position(block.first_bag + i);
      const int64_t first_element = row * table.width + block.first_column;
      T* weights = table.row<T>(row) + block.first_column;
      S* first = kElementSlots > 0 ? slots[0].row<S>(row) + block.first_column : nullptr;
      S* second = kElementSlots > 1 ? slots[1].row<S>(row) + block.first_column : nullptr;
      const S factor = kReduces ? by_row[i] : 0;
      alignas(64) S measures[kMaxColumns];
#pragma omp simd
      for (int64_t c = 0; c < columns; ++c) {
        const S result = visit<kPass>(S(weights[c]), gradients[c], first, second, c, factor);
        if constexpr (kPass == Pass::kMeasure) {
          measures[c] = result;
        } else {
          weights[c] = round(result, first_element + c);
        }
      }
      if constexpr (kPass == Pass::kMeasure) {
        by_row[i] += sum_in_fixed_order(measures, columns);
      }
    }
  }

  // The pass for narrow or strided rows. It vectorises across rows, through a contiguous copy.
  template <Pass kPass>
  void pass_narrow(const Block& block, const S* gradients, S* by_row) const {
    constexpr bool kHasFactors = kReduces && kPass == Pass::kUpdate;
    alignas(64) S values[kTileCells];  // the weights, and then the results
    alignas(64) S state[kMaxSlots][kTileCells];
    alignas(64) S factors[kHasFactors ? kTileCells : 1];
    const int64_t columns = kPass == Pass::kOneColumn ? 1 : block.columns;
    for (int64_t i = 0, cell = 0; i < block.bags; ++i) {
      fetch_first_lines(block, block.first_bag + i + kLinesAhead, 1);
      const int64_t row = targets.or_position(block.first_bag + i);
      for (int64_t c = block.first_column; c < block.first_column + columns; ++c, ++cell) {
        values[cell] = S(table.at<T>(row, c));
        for (int slot = 0; slot < kSlotsIn<kPass>; ++slot) {
          state[slot][cell] = slots[slot].template at<S>(row, c);
        }
        if constexpr (kHasFactors) {
          factors[cell] = by_row[i];
        }
      }
    }
#pragma omp simd
    for (int64_t cell = 0; cell < block.bags * columns; ++cell) {
      values[cell] = visit<kPass>(values[cell], gradients[cell], state[0], state[1], cell,
                                  kHasFactors ? factors[cell] : 0);
    }
    for (int64_t i = 0, cell = 0; i < block.bags; ++i) {
      if constexpr (kPass == Pass::kMeasure) {
        by_row[i] += sum_in_fixed_order(values + i * columns, columns);
        continue;
      }
      const int64_t row = targets.or_position(block.first_bag + i);
      for (int64_t c = block.first_column; c < block.first_column + columns; ++c, ++cell) {
        // The state is written first, so that another process that shares the table never sees a
        // trained weight without state.
        for (int slot = 0; slot < kSlotsIn<kPass>; ++slot) {
          slots[slot].template at<S>(row, c) = state[slot][cell];
        }
        table.at<T>(row, c) = round(values[cell], row * table.width + c);
      }
    }
  }

  template <Pass kPass>
  void pass(const Block& block, const S* gradients, S* by_row) const {
    vectorized([*this, block, gradients, by_row]<int>() {
      if constexpr (kPass == Pass::kOneColumn) {
        // A few rows at a time, so that their arithmetic overlaps the wait for the next ones.
        for (int64_t i = 0; i < block.bags; i += kBurst) {
          const Block few{block.first_bag + i, smaller(kBurst, block.bags - i), 0, 1};
          pass_narrow<kPass>(few, gradients + i, nullptr);
        }
      } else if (block.columns < kNarrow || table.column_stride != 1 ||
                 slots[0].column_stride != 1 || slots[1].column_stride != 1) {
        pass_narrow<kPass>(block, gradients, by_row);
      } else {
        pass_wide<kPass>(block, gradients, by_row);
      }
    });
  }

  // Turns each row's total into its factor.
  void settle(int64_t first_bag, int64_t bags, S* by_row) const {
    vectorized([*this, first_bag, bags, by_row]<int>() {
      for (int64_t i = 0; i < bags; ++i) {
        const int64_t row = targets.or_position(first_bag + i);
        S state[kMaxSlots] = {};
        for (int slot = kElementSlots; slot < kSlots; ++slot) {
          state[slot] = *slots[slot].template row<S>(row);
        }
        by_row[i] = formula.settle(by_row[i], state);
        for (int slot = kElementSlots; slot < kSlots; ++slot) {
          *slots[slot].template row<S>(row) = state[slot];
        }
      }
    });
  }
};

template <class T, class Formula>
void update_rows(const Context& context, const Pooling& pooling, const Update& update,
                 const Formula& formula, const BeforeUpdate& before = nullptr) {
  using S = Sum<T>;
  constexpr bool kReduces = kReducesRow<Formula>;
  const RowUpdater<T, Formula> updater{formula,         WeightRounding<T, Formula>(update.settings),
                                       update.table,    update.slots,
                                       pooling.targets, pooling.bags.num_bags - 1};
  const int64_t width = update.table.width;
  // A rule with two passes keeps its summed gradients in the tile between them. Rows that are wider
  // than a tile are summed twice instead.
  const bool keeps_sums = kReduces && width > 1 && width <= kTileCells;
  const int64_t tile_width = keeps_sums ? width : smaller(width, kMaxColumns);
  for_each_band(context, pooling, kUpdateCost, tile_width, [&](int64_t first_bag, int64_t bags) {
    if (before) {
      before(first_bag, bags);
    }
    alignas(64) S tile[kTileCells];
    S by_row[kMaxBlockBags];
    const auto run = [&]<Pass kPass>(bool needs_sums) {
      for (int64_t column = 0; column < width; column += kMaxColumns) {
        const Block block{first_bag, bags, column, smaller(kMaxColumns, width - column)};
        S* gradients = tile + (keeps_sums ? column * bags : 0);
        if (first_bag == 0) {  // the passes prefetch only rows that lie further ahead
          updater.fetch_first_lines(block, 0, kLinesAhead);
        }
        if (needs_sums) {
          // The measuring pass is too quick to hide the weights' cache misses, so the weights are
          // prefetched while the gradients are summed.
          const char* starts[kMaxBlockBags];
          const bool fetches = kPass == Pass::kMeasure && width >= kNarrow;
          sum_bags(pooling, block, gradients, block.columns,
                   fetches ? next_rows(update.table, pooling.targets, block, starts) : NextRows{});
        }
        updater.template pass<kPass>(block, gradients, by_row);
      }
    };
    if (width == 1) {
      return run.template operator()<Pass::kOneColumn>(/*needs_sums=*/true);
    }
    if constexpr (kReduces) {
      std::fill_n(by_row, bags, 0);
      run.template operator()<Pass::kMeasure>(/*needs_sums=*/true);
      updater.settle(first_bag, bags, by_row);
    }
    run.template operator()<Pass::kUpdate>(/*needs_sums=*/!keeps_sums);
  });
}

}  // namespace tsg
