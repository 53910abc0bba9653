// FTRL rebuilds each weight from its state, and so would lose a weight that other code has written,
// such as an initialiser. These passes over a step's rows find such "foreign" weights, and either
// refuse the step or adopt them.
#pragma once

#include "device/runs.h"
#include "lookup/rules.h"
#include "rules/ftrl.h"

namespace tsg::ftrl {

// The rows that a step will update.
struct StepRows {
  Indices targets;
  int64_t count;
  const int64_t* live_count;  // the true count, if only the device knows it yet

  explicit StepRows(const Pooling& gradient)
      : targets(gradient.targets), count(gradient.bags.num_bags), live_count(gradient.live_bags) {}

  TSG_HOST_DEVICE int64_t live_before(int64_t end) const {
    return live_count == nullptr ? end : smaller(end, *live_count);
  }
  TSG_HOST_DEVICE int64_t operator[](int64_t i) const { return targets.or_position(i); }
  TSG_HOST_DEVICE int64_t ahead(int64_t i, int64_t distance) const {
    return (*this)[smaller(i + distance, live_before(count) - 1)];
  }
};

// Returns whether any of the row's `linear` values is not 0. For a trained row, the first value
// nearly always decides.
template <class S>
TSG_HOST_DEVICE bool has_state(const Matrix& linear, int64_t row) {
  for (int64_t c = 0; c < linear.width; ++c) {
    if (static_cast<volatile S&>(linear.at<S>(row, c)) != 0) {  // other processes may share it
      return true;
    }
  }
  return false;
}

// Finds rows that have a weight, but whose `linear` is all zero.
template <class T>
struct WipeCheck {
  using S = Sum<T>;

  Matrix table;
  Matrix linear;
  int64_t* trained_rows;
  S of_empty_state;  // the weight that an empty state gives, which a clip limit may move from 0
  Finding subject;
  Fault* fault;

  // Returns whether the row is already known to have state. Without this bitmap, reading every
  // row's state before the step would make the step up to a tenth slower.
  TSG_HOST_DEVICE bool is_known(int64_t row) const {
    return trained_rows != nullptr &&
           (atomic_read(trained_rows + (row >> 6)) >> (row & 63) & 1) != 0;
  }

  // Two threads may lose each other's bit, which only costs another look at that row.
  TSG_HOST_DEVICE void remember(int64_t row) const {
    if (trained_rows != nullptr) {
      int64_t* word = trained_rows + (row >> 6);
      atomic_write(word, atomic_read(word) | int64_t(uint64_t{1} << (row & 63)));
    }
  }

  TSG_HOST_DEVICE void inspect(int64_t row) const {
    if (has_state<S>(linear, row)) {
      return remember(row);
    }
    for (int64_t c = 0; c < table.width; ++c) {
      const S weight = S(table.at<T>(row, c));
      if (weight == 0 || weight == of_empty_state) {
        continue;
      }
      // A process that shares the table may just have trained this row. That process writes the
      // state before the weight, so the state is read again here.
      if (!has_state<S>(linear, row) && atomic_add(&fault->claims, 1) == 0) {
        fault->first = subject;
        fault->first.position = row;
        fault->first.weight = weight;
      }
      return;
    }
  }
};

template <class T>
void find_weight_without_state(const Context& context, const Pooling& gradient,
                               const Update& update, const Finding& subject, Fault* fault) {
  using S = Sum<T>;
  constexpr int64_t kRun = 64;
  const StepRows rows(gradient);
  const S of_empty_state = S(T(Clip<S>(update.settings)(0)));
  const WipeCheck<T> check{update.table,   update.slots[1], update.trained_rows,
                           of_empty_state, subject,         fault};
  const auto each_run = [=] TSG_HOST_DEVICE(int64_t begin, int64_t end, Team team) {
    int64_t unknown[kRun / Team::kSize + 1];  // listed first, so that their cache misses overlap
    int64_t count = 0;
    for (const int64_t i : team.share(begin, rows.live_before(end))) {
      unknown[count] = rows[i];
      count += check.is_known(unknown[count]) ? 0 : 1;
    }
    for (int64_t i = 0; i < count; ++i) {
      prefetch(check.linear.template row<S>(unknown[i]), 1);
    }
    for (int64_t i = 0; i < count; ++i) {
      check.inspect(unknown[i]);
    }
  };
  for_each_run<kRun>(context, check.table.width == 0 ? 0 : rows.count, 4 * rows.count, each_run);
}

// The formula under the current settings, and under the weakest and the strongest penalties so far.
// A row that was last updated under earlier settings still has the weights that those settings
// gave, which lie between the results of `weakest` and `strongest`.
template <class S, bool kSquareRoot>
struct History {
  Formula<S, kSquareRoot> now;
  Formula<S, kSquareRoot> weakest;
  Formula<S, kSquareRoot> strongest;

  TSG_HOST_DEVICE bool is_steady() const {
    return weakest.power_factor == strongest.power_factor && weakest.floor == strongest.floor &&
           weakest.threshold == strongest.threshold &&
           weakest.group_threshold == strongest.group_threshold;
  }
};

// The weights and state of one row. With kContiguous, loops over it vectorise.
template <class T, bool kContiguous>
struct RowView {
  const Matrix& table;
  const Matrix& accumulators;
  const Matrix& linears;
  int64_t row;

  template <class Value>
  TSG_HOST_DEVICE Value& at(const Matrix& matrix, int64_t c) const {
    return kContiguous ? matrix.row<Value>(row)[c] : matrix.at<Value>(row, c);
  }
  TSG_HOST_DEVICE Sum<T> weight(int64_t c) const { return Sum<T>(at<T>(table, c)); }
  TSG_HOST_DEVICE Sum<T> accumulator(int64_t c) const { return at<Sum<T>>(accumulators, c); }
  TSG_HOST_DEVICE Sum<T>& linear(int64_t c) const { return at<Sum<T>>(linears, c); }
};

template <class S, bool kSquareRoot, class Row>
TSG_HOST_DEVICE void adopt_row(const History<S, kSquareRoot>& history, const Row& row, Team team) {
  const auto& now = history.now;
  const auto& weakest = history.weakest;
  const auto& strongest = history.strongest;
  const int64_t width = row.table.width;
  const auto share_kept = [&](const Formula<S, kSquareRoot>& formula) {
    const auto square = [&](int64_t c) {
      return formula.numerator(row.linear(c)) * formula.numerator(row.linear(c));
    };
    return formula.group_threshold == 0 ? S{1}
                                        : formula.share_kept(team.ordered_sum<S>(width, square));
  };
  const S most_kept = share_kept(weakest);
  // The update sums a row's squares in another order, so its share_kept may differ in the last
  // bits.
  constexpr S kErrorOfShare = sizeof(S) == 4 ? 0x1p-17 : 0x1p-46;
  const bool is_steady = history.is_steady();
  const S least_kept = is_steady ? most_kept : share_kept(strongest);
  const auto count_foreign = [&](int64_t c, bool has_one_weight) {
    const S power = now.power(row.accumulator(c));
    const S above = weakest.numerator(row.linear(c));
    const S below = weakest.denominator_at(power);
    const S unshrunk = below == 0 ? S{0} : above / below;
    const S largest = now.clip(most_kept * unshrunk);
    const S smallest = has_one_weight
                           ? largest
                           : now.weight_from(least_kept * strongest.numerator(row.linear(c)),
                                             strongest.denominator_at(power));
    const S slack = now.tolerance.around(largest) + kErrorOfShare * std::fabs(unshrunk);
    const S nearest = clamp(row.weight(c), smaller(smallest, largest), larger(smallest, largest));
    return std::fabs(row.weight(c) - nearest) > slack ? S{1} : S{0};
  };
  const S foreign =
      is_steady ? team.ordered_sum<S>(width, [&](int64_t c) { return count_foreign(c, true); })
                : team.ordered_sum<S>(width, [&](int64_t c) { return count_foreign(c, false); });
  if (foreign == 0) {
    return;
  }
  // To reproduce the row, `linear` must make up for what l21 takes off its norm.
  const auto denominator = [&](int64_t c) {
    return now.denominator_at(now.power(row.accumulator(c)));
  };
  const S squares = team.ordered_sum<S>(width, [&](int64_t c) {
    return row.weight(c) * denominator(c) * (row.weight(c) * denominator(c));
  });
  const S stretch = squares == 0 ? S{1} : 1 + now.group_threshold / std::sqrt(squares);
  for (const int64_t c : team.share(0, width)) {
    if (now.group_threshold != 0 || count_foreign(c, is_steady) != 0) {
      row.linear(c) = now.linear_that_gives(row.weight(c), stretch * denominator(c));
    }
  }
}

// Sets `linear` to reproduce each weight that the state cannot have given. AdoptingFormula does the
// same inside the update, but cannot be used where earlier settings or the rest of the row matter.
template <class T, bool kSquareRoot>
void adopt_weights(const Context& context, const Pooling& gradient, int64_t first, int64_t count,
                   const Update& update, const History<Sum<T>, kSquareRoot>& history) {
  using S = Sum<T>;
  const StepRows rows(gradient);
  const Matrix table = update.table;
  const Matrix accumulators = update.slots[0];
  const Matrix linears = update.slots[1];
  const int64_t width = table.width;
  const bool is_contiguous =
      table.column_stride == 1 && accumulators.column_stride == 1 && linears.column_stride == 1;
  const int64_t distance = larger<int64_t>(2, 16 / (1 + width / 32));
  const auto each_row = [=] TSG_HOST_DEVICE(int64_t offset, Team team) {
    const int64_t i = first + offset;
    if (i >= rows.live_before(rows.count)) {
      return;
    }
    if (!is_contiguous) {
      return adopt_row(history, RowView<T, false>{table, accumulators, linears, rows[i]}, team);
    }
    const int64_t upcoming = rows.ahead(i, distance);
    prefetch(table.row<T>(upcoming), width * sizeof(T));
    prefetch(accumulators.row<S>(upcoming), width * sizeof(S));
    prefetch(linears.row<S>(upcoming), width * sizeof(S));
    adopt_row(history, RowView<T, true>{table, accumulators, linears, rows[i]}, team);
  };
  for_each_row(context, width == 0 ? 0 : count, /*work=*/0, each_row);
}

}  // namespace tsg::ftrl
