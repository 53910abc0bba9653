#include "lookup/bag_gains.h"

#include "device/device.h"
#include "launch.h"

namespace tsg {
namespace {

// Counts the entries of bags that are given by bag_of_entry, in any order. Each run of entries of
// one bag adds its end to the count and subtracts its start, which takes few atomics.
template <class S>
void scales_from_counts(const Context& context, const Bags& bags, S* scales) {
  const auto memory = zeroed<int64_t>(context, bags.num_bags);
  int64_t* counts = memory.get();
  for_each(context, bags.num_ids, [=] TSG_HOST_DEVICE(int64_t j) {
    const int64_t bag = bags.bag_of_entry[j];
    const bool starts = j == 0 || bags.bag_of_entry[j - 1] != bag;
    const bool ends = j + 1 == bags.num_ids || bags.bag_of_entry[j + 1] != bag;
    if (starts || ends) {
      atomic_add(counts + bag, (ends ? j + 1 : 0) - (starts ? j : 0));
    }
  });
  for_each(context, bags.num_bags, [=] TSG_HOST_DEVICE(int64_t bag) {
    scales[bag] = mode_scale(bags.mode, static_cast<S>(counts[bag]));
  });
}

template <class S>
void scales_from_entries(const Context& context, const Bags& bags, S* scales) {
  for_each_row(context, bags.num_bags, bags.num_ids, [=] TSG_HOST_DEVICE(int64_t bag, Team team) {
    double total = 0;  // a float stops counting at 2^24
    for (const int64_t j : team.share(bags.begin(bag), bags.end(bag))) {
      if (bags.ids.or_position(j) != bags.padding_id) {
        total += divisor_term<double>(bags.mode_of(bag), bags.weight<S>(j));
      }
    }
    total = team.sum(total);
    if (team.leads()) {
      scales[bag] = static_cast<S>(mode_scale(bags.mode_of(bag), total));
    }
  });
}

template <class S>
void scales_from_lengths(const Context& context, const Bags& bags, S* scales) {
  for_each(context, bags.num_bags,
           [=] TSG_HOST_DEVICE(int64_t bag) { scales[bag] = bags.scale<S>(bag); });
}

template <class S>
void write_entries_as(const Context& context, const Bags& bags, Indices ids, S* gains) {
  const int64_t num_bags = bags.num_bags;
  for_each_row(context, num_bags + 1, ids.size, [=] TSG_HOST_DEVICE(int64_t bag, Team team) {
    const bool is_tail = bag == num_bags;
    const S scale = is_tail ? 0 : bags.scale<S>(bag);
    for (const int64_t j : team.share(bags.begin(bag), is_tail ? ids.size : bags.end(bag))) {
      ids.set(j, is_tail ? kSkippedId : bags.ids[j]);
      gains[j] = is_tail ? 0 : bags.weight<S>(j) * scale;
    }
  });
}

// With out = scale * Σ u·row and dot = <grad, row>, the derivative in u is scale * dot, less the
// part that comes through the scale: scale² * Σ u·dot for a mean, and scale³ * u * Σ u·dot for
// sqrt_n.
template <class T, class S = Sum<T>>
void weight_gradient_as(const Context& context, const Term& term, const Matrix& table, S* out,
                        Indices places) {
  const Matrix grad = term.grad;
  const Bags bags = term.bags;
  const Indices grad_rows = term.grad_rows;
  const int64_t work = bags.num_ids * table.width;
  for_each_row(context, bags.num_bags, work, [=] TSG_HOST_DEVICE(int64_t bag, Team team) {
    const int64_t grad_row = grad_rows.or_position(bag);
    const Mode mode = bags.mode_of(bag);
    S weighted_dots = 0;
    for (int64_t j = bags.begin(bag); j < bags.end(bag); ++j) {
      const int64_t id = bags.ids[j];
      S dot = 0;
      for (const int64_t column : team.share(0, bags.skips(id) ? 0 : table.width)) {
        dot += S(grad.at<T>(grad_row, column)) * S(table.at<T>(id, column));
      }
      dot = team.sum(dot);
      weighted_dots += bags.skips(id) ? 0 : bags.weight<S>(j) * dot;
      if (team.leads()) {
        out[places.or_position(j)] = dot;
      }
    }
    if (mode == Mode::kSum) {
      return;
    }
    team.sync();
    const S scale = bags.scale<S>(bag);
    for (const int64_t j : team.share(bags.begin(bag), bags.end(bag))) {
      const S slope = mode == Mode::kMean ? scale : scale * scale * bags.weight<S>(j);
      S& own = out[places.or_position(j)];
      own = bags.ids[j] == bags.padding_id ? 0 : scale * (own - slope * weighted_dots);
    }
  });
}

}  // namespace

std::shared_ptr<void> attach_scales(const Context& context, Bags& bags, DType dtype, bool always) {
  const bool unordered = bags.bag_of_entry.present();
  const bool needs_entries = bags.weights != nullptr || bags.padding_id != kNoPadding;
  if (bags.mode == Mode::kSum || bags.scales != nullptr ||
      !(always || unordered || needs_entries || bags.modes != nullptr)) {
    return nullptr;
  }
  auto memory = context.allocate(bags.num_bags, sum_bytes(dtype));
  with_sum_type(dtype, [&]<class S>() {
    auto* scales = static_cast<S*>(memory.get());
    if (unordered) {
      scales_from_counts(context, bags, scales);
    } else if (needs_entries) {
      scales_from_entries(context, bags, scales);
    } else {
      scales_from_lengths(context, bags, scales);
    }
  });
  bags.scales = memory.get();
  return memory;
}

void write_entries(const Context& context, Bags bags, DType dtype, Indices ids, void* gains) {
  const auto scales = attach_scales(context, bags, dtype);
  with_sum_type(dtype,
                [&]<class S>() { write_entries_as(context, bags, ids, static_cast<S*>(gains)); });
}

void weight_gradient(const Context& context, Term term, const Matrix& table, void* out,
                     Indices places) {
  const auto scales = attach_scales(context, term.bags, table.dtype);
  with_float_type(table.dtype, [&]<class T>() {
    weight_gradient_as<T>(context, term, table, static_cast<Sum<T>*>(out), places);
  });
}

}  // namespace tsg
