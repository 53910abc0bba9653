#include "lookup/stack.h"

#include <algorithm>
#include <numeric>

#include "device/device.h"
#include "launch.h"
#include "lookup/indexing.h"

namespace tsg {
namespace {

using Span = StackedBags::Span;

// Some bags of one feature: the work of one team.
struct Piece {
  Span span;
  int64_t first_bag;  // in the batch
  int64_t end_bag;
  int64_t begin;  // among the feature's entries
  int64_t end;
};

struct Pieces {
  const Span* spans;
  int64_t features;
  StackInput input;
  int64_t step;  // from one of a feature's entries to the next, in the input
  int64_t bags_a_warp = count_bags_a_warp(input.bags);

  // A warp takes about as many entries as it has lanes.
  static int64_t count_bags_a_warp(const Bags& bags) {
    const int64_t most = Team::kSize * bags.num_bags / larger<int64_t>(bags.num_ids, 1);
    return std::clamp<int64_t>(most, 1, int64_t{Team::kSize});
  }

  TSG_HOST_DEVICE int64_t bags_each() const { return Team::kSize == 1 ? 512 : bags_a_warp; }
  TSG_HOST_DEVICE int64_t per_feature() const { return divide_up(input.batch, bags_each()); }
  int64_t count() const { return features * per_feature(); }

  TSG_HOST_DEVICE int64_t entries_before(const Span& span, int64_t bag) const {
    return input.by_sample
               ? bag
               : input.bags.begin(span.feature.position * input.batch + bag) - span.source;
  }

  TSG_HOST_DEVICE Piece operator[](int64_t i) const {
    const Span span = spans[i / per_feature()];
    const int64_t first = i % per_feature() * bags_each();
    const int64_t end = smaller(first + bags_each(), input.batch);
    return {span, first, end, entries_before(span, first), entries_before(span, end)};
  }
};

// `*fault` becomes the distance from the input's end to its first id that is out of range.
template <bool kAdjacent, class From, class To>
void shift_ids(const Context& context, const Pieces& pieces, const From* ids, To* rows,
               int64_t* fault) {
  const int64_t total = pieces.input.bags.num_ids;
  for_each_row(context, pieces.count(), total, [=] TSG_HOST_DEVICE(int64_t i, Team team) {
    const Piece piece = pieces[i];
    const StackFeature feature = piece.span.feature;
    const int64_t step = kAdjacent ? 1 : pieces.step;
    const From* from = ids + piece.span.source;
    To* to = rows + piece.span.target;
    const auto holes = static_cast<uint64_t>(feature.padding_id == kHasHoles ? -kSkippedId : 0);
    const int64_t padding = holes != 0 ? kSkippedId : feature.padding_id;
    const auto is_outside = [&](int64_t id) { return id + holes >= feature.rows + holes; };
    int64_t any_outside = 0;  // a loop with no exit vectorises
    for (const int64_t j : team.share(piece.begin, piece.end)) {
      const int64_t id = from[j * step];
      any_outside |= is_outside(id) ? 1 : 0;
      const To row = To(uint64_t(id) + (id < 0 ? 0 : feature.first_row));
      to[j] = id == padding ? To(kSkippedId) : row;
    }
    for (const int64_t j : team.share(piece.begin, any_outside != 0 ? piece.end : 0)) {
      if (is_outside(from[j * step])) {
        to[j] = To(kSkippedId);
        atomic_max(fault, total - (piece.span.source + j * step));
      }
    }
  });
}

template <class To>
void shift_ids_into(const Context& context, const Pieces& pieces, To* rows, int64_t* fault) {
  pieces.input.bags.ids.typed([&](const auto* ids) {
    if (pieces.step == 1) {
      shift_ids<true>(context, pieces, ids, rows, fault);
    } else {
      shift_ids<false>(context, pieces, ids, rows, fault);
    }
  });
}

// `from_end` is what shift_ids found.
void record_outside(const Context& context, const Pieces& pieces, const int64_t* from_end,
                    const Finding& subject, Fault* fault) {
  for_each(context, pieces.features, [=] TSG_HOST_DEVICE(int64_t i) {
    if (*from_end == 0) {
      return;
    }
    const Span span = pieces.spans[i];
    const int64_t position = pieces.input.bags.num_ids - *from_end;
    const int64_t distance = position - span.source;
    if (distance >= 0 && distance % pieces.step == 0 && distance / pieces.step < span.count &&
        atomic_add(&fault->claims, 1) == 0) {
      Finding& finding = fault->first = subject;
      finding.limit = span.feature.rows;
      finding.position = position;
      finding.value = pieces.input.bags.ids[position];
      finding.feature = span.feature.name;
      finding.position_in_feature = distance / pieces.step;
    }
  });
}

void find_spans(const Context& context, const StackFeature* features, int64_t count,
                const StackInput& input, Span* spans) {
  for_each_row(context, 1, 0, [=] TSG_HOST_DEVICE(int64_t /*only*/, Team team) {
    int64_t placed = 0;
    for (int64_t first = 0; first < count; first += Team::kSize) {
      const int64_t i = first + team.lane;
      const int64_t at = i < count ? features[i].position : 0;
      const int64_t begin = input.bags.begin(at * input.batch);
      const int64_t entries = i < count ? input.bags.begin((at + 1) * input.batch) - begin : 0;
      const int64_t target = team.running_sum(entries, placed) - entries;
      if (i < count) {
        spans[i] = {features[i], input.by_sample ? at : begin, target, entries};
      }
    }
  });
}

// Ends the last bag, and skips the entries after it.
void fill_tail(const Context& context, const Span* last, const Bags& bags) {
  for_each(context, bags.num_ids + 1, [=] TSG_HOST_DEVICE(int64_t j) {
    const int64_t end = last->target + last->count;
    if (j == bags.num_ids) {
      bags.offsets.set(bags.num_bags, end);
    } else if (j >= end) {
      bags.ids.set(j, kSkippedId);
    }
  });
}

// Writes each bag's place in the output to `cells`, and also its offset and mode, if `bags` has
// those arrays.
void place_bags(const Context& context, const Pieces& pieces, const Bags& bags, Indices cells,
                int64_t cell_stride, int64_t row_step) {
  auto* modes = const_cast<Mode*>(bags.modes);
  for_each_row(context, pieces.count(), bags.num_bags, [=] TSG_HOST_DEVICE(int64_t i, Team team) {
    const Piece piece = pieces[i];
    const int64_t first = i / pieces.per_feature() * pieces.input.batch;
    const Stride own = team.share(piece.first_bag, piece.end_bag);
    const int64_t first_cell = piece.span.feature.column / cell_stride;
    for (const int64_t bag : own) {
      cells.set(first + bag, first_cell + bag * row_step);
    }
    if (bags.offsets.present()) {
      const Indices given = pieces.input.bags.offsets;
      const int64_t first_given = piece.span.feature.position * pieces.input.batch;
      for (const int64_t bag : own) {
        static_cast<int32_t*>(bags.offsets.data)[first + bag] =
            static_cast<int32_t>(given[first_given + bag] + piece.span.target - piece.span.source);
      }
    }
    if (modes != nullptr) {
      for (const int64_t bag : own) {
        modes[first + bag] = piece.span.feature.mode;
      }
    }
  });
}

void place_cells(const Context& context, const Span* spans, int64_t features, int64_t batch,
                 Indices cells, int64_t cell_stride, int64_t row_step) {
  for_each_cell(context, features, batch, [=] TSG_HOST_DEVICE(int64_t i, Stride samples) {
    const int64_t first_cell = spans[i].feature.column / cell_stride;
    for (const int64_t sample : samples) {
      cells.set(i * batch + sample, first_cell + sample * row_step);
    }
  });
}

// Reorders `from` from the input's order into the stacked order. If `from` is null, writes each
// entry's position in the input.
template <class S>
void reorder(const Context& context, const Pieces& pieces, const S* from, S* to) {
  const int64_t total = pieces.input.bags.num_ids;
  for_each_row(context, pieces.count(), total, [=] TSG_HOST_DEVICE(int64_t i, Team team) {
    const Piece piece = pieces[i];
    for (const int64_t j : team.share(piece.begin, piece.end)) {
      const int64_t in_input = piece.span.source + j * pieces.step;
      to[piece.span.target + j] = from != nullptr ? from[in_input] : static_cast<S>(in_input);
    }
  });
}

void shift_offsets(const Context& context, const Bags& bags, int64_t shift, Indices out) {
  for_each(context, out.size,
           [=] TSG_HOST_DEVICE(int64_t bag) { out.set(bag, shift + bags.begin(bag)); });
}

void write_feature_starts(const Context& context, const StackInput& input, int64_t features,
                          int64_t* starts) {
  for_each(context, features + 1,
           [=] TSG_HOST_DEVICE(int64_t i) { starts[i] = input.bags.begin(i * input.batch); });
}

}  // namespace

FeatureColumns::FeatureColumns(const Context& context, const StackInput& input, int64_t features,
                               HostReads& reads)
    : ids_(input.bags.ids), features_(features), batch_(input.batch) {
  if (!input.by_sample) {
    starts_.resize(features + 1);
    starts_on_device_ = context.scratch<int64_t>(features + 1);
    write_feature_starts(context, input, features, starts_on_device_.get());
    reads.add(starts_.data(), starts_on_device_.get(), features + 1);
  }
}

KeyColumn FeatureColumns::operator[](int64_t feature) const {
  if (starts_.empty()) {
    return {ids_, feature, batch_, features_};
  }
  return {ids_, starts_[feature], starts_[feature + 1] - starts_[feature]};
}

StackedBags::StackedBags(const Context& context, const StackLayout& layout, const StackInput& input,
                         const Matrix& joined, Fault* fault, const void* table)
    : context_(&context),
      input_(input),
      num_inputs_(layout.num_inputs),
      num_features_(std::ssize(layout.features)),
      joined_stride_(joined.row_stride) {
  for (const StackFeature& feature : layout.features) {
    column_divisor_ = std::gcd(column_divisor_, int64_t{feature.column});
  }
  // The row stride divides the distance between any two bags' places in `joined`, so each bag's
  // columns can be addressed as one row.
  term_.grad = joined;
  term_.grad.width = layout.width;
  term_.grad.row_stride = larger<int64_t>(std::gcd(column_divisor_, joined.row_stride), 1);
  place_features(layout);
  describe_bags(layout, joined);
  if (!waits_to_read()) {
    mark_sections();
  }
  resolve(joined.row_stride / term_.grad.row_stride, fault, table);
}

template <class T>
T* StackedBags::array(int64_t count) {
  return static_cast<T*>(memory_.emplace_back(context_->allocate(count, sizeof(T))).get());
}

Indices StackedBags::indices(int64_t count, int64_t limit) {
  return limit <= INT32_MAX ? Indices(array<int32_t>(count), count)
                            : Indices(array<int64_t>(count), count);
}

void StackedBags::place_features(const StackLayout& layout) {
  const Bags& given = input_.bags;
  spans_ = context_->scratch<Span>(num_features_);
  find_spans(*context_, upload(*context_, layout.features).get(), num_features_, input_,
             spans_.get());
  if (!given.offsets.present()) {
    term_.bags.num_ids = num_features_ * input_.batch * given.bag_size;
  } else if (num_features_ < num_inputs_ && input_.may_wait) {
    const Span last = read_value(*context_, spans_.get() + num_features_ - 1);
    term_.bags.num_ids = last.target + last.count;
  } else {
    term_.bags.num_ids = given.num_ids;
    has_tail_ = num_features_ < num_inputs_;
  }
}

void StackedBags::describe_bags(const StackLayout& layout, const Matrix& joined) {
  Bags& bags = term_.bags;
  const StackFeature& last = layout.features.back();
  bags.num_bags = term_.grad.rows = num_features_ * input_.batch;
  bags.bag_size = input_.bags.bag_size;
  bags.ids = indices(bags.num_ids, last.first_row + last.rows);
  if (input_.bags.offsets.present()) {
    const int64_t count = bags.num_bags + (has_tail_ ? 1 : 0);
    bags.offsets = Indices(array<int32_t>(count), count);
  }
  bags.mode = last.mode;
  for (const StackFeature& feature : layout.features) {
    if (feature.padding_id == kHasHoles ? input_.has_holes : feature.padding_id != kNoPadding) {
      bags.padding_id = kSkippedId;
    }
    if (feature.mode != last.mode && bags.modes == nullptr) {
      bags.modes = array<Mode>(bags.num_bags);
      bags.mode = Mode::kMean;
    }
  }
  const int64_t cells = joined.rows * joined.row_stride + joined.width;
  term_.grad_rows = indices(bags.num_bags, cells / term_.grad.row_stride);
}

void StackedBags::mark_sections() {
  const std::span<const Span> spans(spans_.get(), num_features_);
  sections_ = std::make_shared<std::vector<Section>>();
  for (int64_t i = 0; i < num_features_; ++i) {
    if (i == 0 || spans[i].feature.first_row != sections_->back().first_id) {
      sections_->push_back({i * input_.batch, spans[i].target, spans[i].feature.first_row});
    }
  }
  const StackFeature& last = spans.back().feature;
  sections_->push_back({term_.bags.num_bags, term_.bags.num_ids, last.first_row + last.rows});
  term_.sections = *sections_;
}

void StackedBags::resolve(int64_t row_step, Fault* fault, const void* table) {
  const Context& context = *context_;
  Bags& bags = term_.bags;
  const Pieces pieces{spans_.get(), num_features_, input_, input_.by_sample ? num_inputs_ : 1};
  const auto from_end = zeroed<int64_t>(context, 1);
  if (bags.ids.is_int64) {
    shift_ids_into(context, pieces, static_cast<int64_t*>(bags.ids.data), from_end.get());
  } else {
    shift_ids_into(context, pieces, static_cast<int32_t*>(bags.ids.data), from_end.get());
  }
  if (fault != nullptr) {
    record_outside(context, pieces, from_end.get(), {table, Demand::kRange, "ids"}, fault);
  }
  place_bags(context, pieces, bags, term_.grad_rows, term_.grad.row_stride, row_step);
  if (has_tail_) {
    fill_tail(context, spans_.get() + num_features_ - 1, bags);
  }
  if (input_.bags.weights != nullptr) {
    with_sum_type(term_.grad.dtype, [&]<class S>() {
      S* weights = array<S>(bags.num_ids);
      zero_bytes(context, weights, has_tail_ ? bags.num_ids * int64_t{sizeof(S)} : 0);
      reorder(context, pieces, static_cast<const S*>(input_.bags.weights), weights);
      bags.weights = weights;
    });
  }
}

Term StackedBags::term_in(const Context& context, const Matrix& joined,
                          std::vector<std::shared_ptr<void>>& memory) const {
  Term term = term_;
  term.grad = cells_of(term_, joined);
  if (joined.row_stride != joined_stride_) {
    const int64_t stride = larger<int64_t>(std::gcd(column_divisor_, joined.row_stride), 1);
    const int64_t count = term.bags.num_bags;
    const bool is_far = (joined.rows * joined.row_stride + joined.width) / stride > INT32_MAX;
    void* cells = memory.emplace_back(context.allocate(count, is_far ? 8 : 4)).get();
    term.grad.row_stride = stride;
    term.grad_rows = is_far ? Indices(static_cast<int64_t*>(cells), count)
                            : Indices(static_cast<int32_t*>(cells), count);
    place_cells(context, spans_.get(), num_features_, input_.batch, term.grad_rows, stride,
                joined.row_stride / stride);
  }
  return term;
}

void StackedBags::write_input_positions(int32_t* out) const {
  const Pieces pieces{spans_.get(), num_features_, input_, input_.by_sample ? num_inputs_ : 1};
  reorder<int32_t>(*context_, pieces, nullptr, out);
}

void join_bags(const Context& context, std::span<const Bags> features, Indices ids,
               Indices offsets) {
  int64_t first_id = 0;
  int64_t first_bag = 0;
  for_each_part(context, std::ssize(features), [&](int64_t i) {
    const Bags& bags = features[i];
    copy_indices(context, bags.ids, ids.part(first_id, first_id + bags.num_ids));
    const int64_t own = bags.num_bags + (i + 1 == std::ssize(features) ? 1 : 0);
    shift_offsets(context, bags, first_id, offsets.part(first_bag, first_bag + own));
    first_id += bags.num_ids;
    first_bag += bags.num_bags;
  });
}

}  // namespace tsg
