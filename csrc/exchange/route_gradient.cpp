// The backward half of a Route. It reuses the grouping that found the distinct ids.
#include <limits>

#include "device/runs.h"
#include "exchange/route.h"
#include "launch.h"
#include "lookup/bag_gains.h"
#include "lookup/products.h"

namespace tsg {
namespace {

// Calls `body(entry, bag)` for each entry.
template <class Body>
void for_each_entry(const Context& context, const Bags& bags, const Body& body) {
  if (bags.bag_of_entry.present()) {
    for_each(context, bags.num_ids,
             [=] TSG_HOST_DEVICE(int64_t j) { body(j, bags.bag_of_entry[j]); });
    return;
  }
  for_each_row(context, bags.num_bags, bags.num_ids, [=] TSG_HOST_DEVICE(int64_t bag, Team team) {
    for (const int64_t j : team.share(bags.begin(bag), bags.end(bag))) {
      body(j, bag);
    }
  });
}

template <class Id>
struct WriteRow {
  Indices grad_rows;
  Id* out;
  TSG_HOST_DEVICE void operator()(int64_t j, int64_t bag) const {
    out[j] = static_cast<Id>(grad_rows.or_position(bag));
  }
};

template <class S>
struct WriteGain {
  Bags bags;
  S* out;
  TSG_HOST_DEVICE void operator()(int64_t j, int64_t bag) const {
    out[j] = bags.weight<S>(j) * bags.scale<S>(bag);
  }
};

// Returns the value that `write` gives each entry, reordered as the entries of `groups` are.
template <class T, class Write>
Scratch<T> by_group(const Context& context, const Bags& bags, const Bags& groups, Write write) {
  const auto of_entries = context.scratch<T>(bags.num_ids);
  const auto result = context.scratch<T>(groups.num_ids);
  const T* from = write.out = of_entries.get();
  T* to = result.get();
  const auto* positions = static_cast<const int32_t*>(groups.ids.data);
  for_each_entry(context, bags, write);
  for_each(context, groups.num_ids, [=] TSG_HOST_DEVICE(int64_t j) { to[j] = from[positions[j]]; });
  return result;
}

// Replaces each entry of `groups` by the row of the term's gradient that the entry reads. Returns
// the memory of the new ids.
std::shared_ptr<void> point_at_rows(const Context& context, const Term& term, Bags& groups) {
  const auto as = [&]<class Id>(WriteRow<Id> write) -> std::shared_ptr<void> {
    const auto rows = by_group<Id>(context, term.bags, groups, write);
    groups.ids = Indices(rows.get(), groups.num_ids);
    return rows;
  };
  return term.grad_rows.is_int64 ? as(WriteRow<int64_t>{term.grad_rows, nullptr})
                                 : as(WriteRow<int32_t>{term.grad_rows, nullptr});
}

// Sets each query's scale to `scale` times the scale of the bag in `bags` that the query is part
// of. Returns the memory of the scales, or null if none are needed.
template <class S>
std::shared_ptr<void> scale_queries(const Context& context, Bags& queries, S scale,
                                    const Bags& bags) {
  if (scale == 1 && bags.mode == Mode::kSum) {
    return nullptr;
  }
  const auto memory = context.scratch<S>(queries.num_bags);
  S* scales = memory.get();
  for_each(context, queries.num_bags, [=] TSG_HOST_DEVICE(int64_t i) {
    scales[i] = bags.mode == Mode::kSum ? scale : scale * bags.scale<S>(i / bags.bag_size);
  });
  queries.scales = scales;
  queries.mode = Mode::kMean;  // any but a sum makes the kernels read the scales
  return memory;
}

void repeat_rows(const Context& context, const Term& term, int64_t times, int64_t* out) {
  const Indices grad_rows = term.grad_rows;
  for_each(context, term.bags.num_bags, [=] TSG_HOST_DEVICE(int64_t bag) {
    for (int64_t i = 0; i < times; ++i) {
      out[bag * times + i] = grad_rows.or_position(bag);
    }
  });
}

template <class S>
void find_beyond(const Context& context, const S* values, int64_t count, S limit, int64_t* found) {
  constexpr int64_t kBlock = 4096;
  zero_bytes(context, found, sizeof(int64_t));
  for_each_run<kBlock>(context, count, count,
                       [=] TSG_HOST_DEVICE(int64_t begin, int64_t end, Team team) {
                         int any = 0;
                         for (const int64_t j : team.share(begin, end)) {
                           any |= std::abs(values[j]) <= limit ? 0 : 1;  // which NaN fails too
                         }
                         if (any != 0) {
                           atomic_write(found, 1);
                         }
                       });
}

void drop_unused_rows(const Context& context, const Bags& groups, const int32_t* query_of_group,
                      const Route::Firsts* firsts, int64_t shards, const bool* used, Indices keys) {
  for_each(context, groups.num_bags, [=] TSG_HOST_DEVICE(int64_t group) {
    for (int64_t j = groups.begin(group); j < groups.end(group); ++j) {
      if (used[groups.ids[j]]) {
        return;
      }
    }
    const int64_t query = query_of_group[group];
    const auto holds_it = [&](int64_t owner) { return firsts[owner].bag_query > query; };
    const Route::Firsts own = firsts[first_reaching(shards, holds_it)];
    keys.set(own.key + query - own.query, kAbsentId);
  });
}

// A bag's keys start where those of the unit before it end.
// `ends` has `units` cursors for each owner, of which the pieces' begin at `first`.
void drop_unused_bags(const Context& context, const BagPieces& cuts, Indices rows,
                      const int64_t* ends, int64_t first, int64_t units, int64_t shards,
                      const bool* used, Indices keys) {
  for_each_row(context, cuts.whole.num_bags, 0, [=] TSG_HOST_DEVICE(int64_t bag, Team team) {
    for (int64_t owner = 0; owner < shards && !used[rows.or_position(bag)]; ++owner) {
      const int64_t unit = owner * units + first + cuts.first_piece(bag);
      const int64_t last_unit = owner * units + first + cuts.first_piece(bag + 1) - 1;
      for (const int64_t j : team.share(unit == 0 ? 0 : ends[unit - 1], ends[last_unit])) {
        keys.set(j, kAbsentId);
      }
    }
  });
}

}  // namespace

void Route::sum(const Context& context, const Matrix& grad, double scale,
                const Matrix& sums) const {
  if (groups_.bags.num_bags > 0) {
    sum_rows(context, cells_of(by_row_.term, grad), scale, sums);
  }
  if (bag_answers_.num_bags > 0) {
    sum_bags(context, cells_of(by_bag_.term, grad), scale, sums);
  }
}

void Route::sum_rows(const Context& context, const Matrix& grad, double scale,
                     const Matrix& sums) const {
  with_sum_type(dtype_, [&]<class S>() {
    const Bags& bags = by_row_.term.bags;
    Bags groups = groups_.bags;
    const auto gains = bags.has_gains()
                           ? by_group<S>(context, bags, groups, WriteGain<S>{bags, nullptr})
                           : nullptr;
    groups.weights = gains.get();
    const auto rows = point_at_rows(context, by_row_.term, groups);
    const auto scales = scale_queries(context, groups, static_cast<S>(scale), Bags{});
    Lookup(context, grad, groups, Indices(query_of_group_.get(), groups.num_bags)).write(sums);
  });
}

void Route::sum_bags(const Context& context, const Matrix& grad, double scale,
                     const Matrix& sums) const {
  const int64_t count = bag_answers_.num_ids;
  const auto rows = context.scratch<int64_t>(count);
  repeat_rows(context, by_bag_.term, shards_, rows.get());
  Bags queries = single_entry_bags(count, Indices(rows.get(), count));
  const auto scales = with_sum_type(dtype_, [&]<class S>() {
    return scale_queries(context, queries, static_cast<S>(scale), bag_answers_);
  });
  Lookup(context, grad, queries, bag_answers_.ids).write(sums);
}

void Route::find_overflow(const Context& context, const Matrix& sums, int64_t* may_overflow) const {
  const int64_t addends = shards_ * (1 + by_bag_.term.bags.num_ids);
  with_sum_type(dtype_, [&]<class S>() {
    find_beyond(context, static_cast<const S*>(sums.data), sums.rows * sums.width,
                std::numeric_limits<S>::max() / static_cast<S>(addends), may_overflow);
  });
}

void Route::drop_unused(const Context& context, const bool* used, Indices keys) const {
  if (Bags groups = groups_.bags; groups.num_bags > 0) {
    const auto rows = point_at_rows(context, by_row_.term, groups);
    drop_unused_rows(context, groups, query_of_group_.get(), firsts_.get(), shards_, used, keys);
  }
  drop_unused_bags(context, cuts_, by_bag_.term.grad_rows, cursors_.get(), chunks_.num_bags,
                   units(), shards_, used, keys);
}

void Route::weight_gradient(const Context& context, const Matrix& grad, const Matrix& answers,
                            void* out) const {
  if (by_row_.input_positions.present()) {
    const Term term{cells_of(by_row_.term, grad), row_answers_, {}, by_row_.term.grad_rows};
    tsg::weight_gradient(context, term, answers, out, by_row_.input_positions);
  }
}

}  // namespace tsg
