// The sink that applies an optimizer's rule to each summed row while it is in the cache.
#include "cpu/isa.h"
#include "cpu/prefetch.h"
#include "cpu/tiles.h"

namespace tsg {
namespace {

constexpr int64_t kLinesAhead = 32;  // in each of the table and its slots
constexpr int64_t kBurst = 8;        // rows whose first lines are fetched together
constexpr int64_t kBurstRowsAhead = 16;
constexpr int64_t kUpdateCost = 8;  // of one row, in entries summed
constexpr int64_t kNarrow = 8;      // rows below this width do not fill a vector

template <class T, class Rule>
struct RowUpdater {
  using S = Sum<T>;
  static constexpr bool kTwoSlots = Rule::kSlots == 2;

  Rule rule;
  Matrix table;
  Matrix first_slot;
  Matrix second_slot;
  Indices targets;
  int64_t last_bag;

  int64_t row_ahead(int64_t bag, int64_t distance) const {
    return targets.or_position(smaller(bag + distance, last_bag));
  }

  // Together, so that their walks of the page table overlap. In a large table each row needs one.
  void fetch_first_lines(const Block& block, int64_t first_bag, int64_t count) const {
    const RowPrefetcher weights_ahead(table, block.first_column, block.columns);
    const RowPrefetcher first_ahead(first_slot, block.first_column, block.columns);
    const RowPrefetcher second_ahead(second_slot, block.first_column, block.columns);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t row = row_ahead(first_bag, i);
      weights_ahead.fetch_first_line(row);
      first_ahead.fetch_first_line(row);
      if constexpr (kTwoSlots) {
        second_ahead.fetch_first_line(row);
      }
    }
  }

  // Vectorised along each row.
  void update_wide(const Block& block, const S* gradients) const {
    const int64_t columns = block.columns;
    const RowPrefetcher weights_ahead(table, block.first_column, columns);
    const RowPrefetcher first_ahead(first_slot, block.first_column, columns);
    const RowPrefetcher second_ahead(second_slot, block.first_column, columns);
    const int64_t distance = prefetch_distance(columns * sizeof(S), kLinesAhead);
    const bool more_lines = weights_ahead.has_more_lines() || first_ahead.has_more_lines() ||
                            second_ahead.has_more_lines();
    for (int64_t i = 0; i < block.bags; ++i, gradients += columns) {
      if (i % kBurst == 0) {
        fetch_first_lines(block, block.first_bag + i + kBurstRowsAhead, kBurst);
      }
      if (more_lines) {
        const int64_t upcoming = row_ahead(block.first_bag + i, distance);
        weights_ahead.fetch<kMaxColumns * sizeof(T)>(upcoming);
        first_ahead.fetch<kMaxColumns * sizeof(S)>(upcoming);
        if constexpr (kTwoSlots) {
          second_ahead.fetch<kMaxColumns * sizeof(S)>(upcoming);
        }
      }
      const int64_t row = targets.or_position(block.first_bag + i);
      const int64_t first_element = row * table.width + block.first_column;
      T* weights = table.row<T>(row) + block.first_column;
      S* first = first_slot.row<S>(row) + block.first_column;
      S* second = kTwoSlots ? second_slot.row<S>(row) + block.first_column : first;
#pragma omp simd
      for (int64_t column = 0; column < columns; ++column) {
        const S weight = rule(S(weights[column]), gradients[column], first[column], second[column]);
        weights[column] = rule.template store<T>(weight, first_element + column);
      }
    }
  }

  // Vectorised across rows, through a contiguous copy. Any strides will do.
  template <bool kOneColumn>
  void update_narrow(const Block& block, const S* gradients) const {
    alignas(64) S weights[kTileCells];
    alignas(64) S first[kTileCells];
    alignas(64) S second[kTileCells];
    const int64_t columns = kOneColumn ? 1 : block.columns;
    for (int64_t i = 0, cell = 0; i < block.bags; ++i) {
      fetch_first_lines(block, block.first_bag + i + kLinesAhead, 1);
      const int64_t row = targets.or_position(block.first_bag + i);
      for (int64_t c = block.first_column; c < block.first_column + columns; ++c, ++cell) {
        weights[cell] = S(table.at<T>(row, c));
        first[cell] = first_slot.at<S>(row, c);
        if constexpr (kTwoSlots) {
          second[cell] = second_slot.at<S>(row, c);
        }
      }
    }
#pragma omp simd
    for (int64_t cell = 0; cell < block.bags * columns; ++cell) {
      weights[cell] = rule(weights[cell], gradients[cell], first[cell], second[cell]);
    }
    for (int64_t i = 0, cell = 0; i < block.bags; ++i) {
      const int64_t row = targets.or_position(block.first_bag + i);
      for (int64_t c = block.first_column; c < block.first_column + columns; ++c, ++cell) {
        table.at<T>(row, c) = rule.template store<T>(weights[cell], row * table.width + c);
        first_slot.at<S>(row, c) = first[cell];
        if constexpr (kTwoSlots) {
          second_slot.at<S>(row, c) = second[cell];
        }
      }
    }
  }
};

template <class T, class Rule>
void update_with(const Context& context, const Pooling& pooling, const Update& update,
                 const Rule& rule) {
  const Matrix& second_slot = Rule::kSlots == 2 ? update.second_slot : update.first_slot;
  const RowUpdater<T, Rule> updater{rule,        update.table,    update.first_slot,
                                    second_slot, pooling.targets, pooling.bags.num_bags - 1};
  const bool contiguous_rows = update.table.column_stride == 1 &&
                               update.first_slot.column_stride == 1 &&
                               second_slot.column_stride == 1;
  for_each_tile(context, pooling, kUpdateCost, kTileCells, [&](const Block& block) {
    alignas(64) Sum<T> tile[kTileCells];
    const Sum<T>* gradients = tile;
    if (block.first_bag == 0) {  // the loops look ahead, so nothing else asks for these in time
      updater.fetch_first_lines(block, 0, kLinesAhead);
    }
    sum_bags(pooling, block, tile, block.columns);
    vectorized([updater, block, gradients, contiguous_rows]<int>() {
      if (block.columns == 1) {
        // A few rows at a time, so that their arithmetic overlaps the wait for the next ones.
        for (int64_t i = 0; i < block.bags; i += kBurst) {
          const Block few{block.first_bag + i, smaller(kBurst, block.bags - i), block.first_column,
                          1};
          updater.template update_narrow<true>(few, gradients + i);
        }
      } else if (block.columns < kNarrow || !contiguous_rows) {
        updater.template update_narrow<false>(block, gradients);
      } else {
        updater.update_wide(block, gradients);
      }
    });
  });
}

}  // namespace

void update_rows(const Context& context, const Pooling& pooling, const Update& update) {
  with_rule_for(update,
                [&]<class T>(const auto& rule) { update_with<T>(context, pooling, update, rule); });
}

}  // namespace tsg
