#include "exchange/sharding.h"

#include <algorithm>

#include "core/random.h"
#include "launch.h"
#include "lookup/products.h"

namespace tsg {
namespace {

template <class T>
void fill_normal_rows_as(const Context& context, const Matrix& shard, uint64_t seed,
                         uint64_t first_row, uint64_t row_step) {
  for_each_cell(context, shard.rows, shard.width, [=] TSG_HOST_DEVICE(int64_t row, Stride columns) {
    const uint64_t row_seed = scramble(scramble(seed) + first_row + row * row_step);
    for (const int64_t column : columns) {
      // Box and Muller's transform of two uniform numbers.
      const uint64_t bits = scramble(row_seed + column);
      const float radius = (static_cast<float>(bits >> 40) + 1) * 0x1p-24F;
      const float angle = static_cast<float>(bits & 0xffffff) * (6.2831853F * 0x1p-24F);
      shard.at<T>(row, column) = T(std::sqrt(-2 * std::log(radius)) * std::cos(angle));
    }
  });
}

// Where one feature's values go in the joined arrays. An array that no feature needs is null.
template <class S>
struct FeaturePlace {
  int64_t first_bag;
  int64_t first_entry;
  Indices ids;
  int32_t* offsets;
  int32_t* grad_rows;
  Mode* modes;
  S* weights;
  int32_t* input_positions;
};

template <class S>
void place_feature(const Context& context, const PlacedBags& feature,
                   const FeaturePlace<S>& place) {
  const Bags bags = feature.bags;
  for_each(context, bags.num_ids, [=] TSG_HOST_DEVICE(int64_t j) {
    const int64_t id = bags.ids[j];
    place.ids.set(place.first_entry + j, bags.skips(id) ? kSkippedId : feature.first_id + id);
  });
  for_each(context, bags.num_bags, [=] TSG_HOST_DEVICE(int64_t bag) {
    place.offsets[place.first_bag + bag] = int32_t(place.first_entry + bags.begin(bag));
    place.grad_rows[place.first_bag + bag] = int32_t(feature.first_bag + bag);
    if (place.modes != nullptr) {
      place.modes[place.first_bag + bag] = bags.mode;
    }
  });
  for_each(context, place.weights != nullptr ? bags.num_ids : 0, [=] TSG_HOST_DEVICE(int64_t j) {
    place.weights[place.first_entry + j] = bags.weight<S>(j);
    place.input_positions[place.first_entry + j] = int32_t(feature.first_entry + j);
  });
}

// A table's keys, and where its rows lie in a matrix that spans all the tables.
struct KeyRange {
  int64_t first_key;
  int64_t rows;
  int64_t first_row;
  int64_t row_step;
};

template <class Row>
Scratch<Row> rows_of_keys(const Context& context, const std::vector<KeyRange>& ranges,
                          Indices keys) {
  const auto memory = context.scratch<Row>(keys.size);
  Row* rows = memory.get();
  const auto row_of = [] TSG_HOST_DEVICE(const KeyRange& range, int64_t key) {
    const uint64_t own = uint64_t(key) - uint64_t(range.first_key);
    return Row(own < uint64_t(range.rows) ? range.first_row + int64_t(own) * range.row_step
                                          : kSkippedId);
  };
  if (ranges.size() == 1) {
    const KeyRange only = ranges[0];
    for_each(context, keys.size,
             [=] TSG_HOST_DEVICE(int64_t j) { rows[j] = row_of(only, keys[j]); });
    return memory;
  }
  const auto uploaded = upload(context, ranges);
  const KeyRange* all = uploaded.get();
  const int64_t later = std::ssize(ranges) - 1;
  for_each(context, keys.size, [=] TSG_HOST_DEVICE(int64_t j) {
    const int64_t key = keys[j];
    const auto is_past = [&](int64_t table) { return all[table + 1].first_key > key; };
    rows[j] = row_of(all[first_reaching(later, is_past)], key);
  });
  return memory;
}

// Turns lengths into offsets, clamped to [0, total] so that bad lengths cannot reach past the keys.
Scratch<int64_t> offsets_of(const Context& context, Indices lengths, int64_t total) {
  const auto memory = context.scratch<int64_t>(lengths.size);
  int64_t* offsets = memory.get();
  for_each(context, lengths.size, [=] TSG_HOST_DEVICE(int64_t i) {
    offsets[i] = smaller(larger<int64_t>(lengths[i], 0), total);
  });
  exclusive_scan(context, offsets, lengths.size);
  for_each(context, lengths.size,
           [=] TSG_HOST_DEVICE(int64_t i) { offsets[i] = smaller(offsets[i], total); });
  return memory;
}

template <class Id>
bool has_negative(const Context& context, const Id* ids, int64_t count) {
  int64_t found = 0;
  find_first(context, count, &found, [=] TSG_HOST_DEVICE(int64_t j) { return ids[j] < 0; });
  return found != 0;
}

// Returns the queries as bags of row numbers. A key that names no row is skipped.
template <class Row>
Bags bags_over(const Context& context, const std::vector<KeyRange>& ranges, Indices keys,
               Indices lengths, std::vector<std::shared_ptr<void>>& memory) {
  const auto rows = rows_of_keys<Row>(context, ranges, keys);
  memory.push_back(rows);
  Bags bags = single_entry_bags(keys.size, Indices(rows.get(), keys.size));
  bags.padding_id = may_have_holes(context, bags.ids) ? kSkippedId : kNoPadding;
  if (lengths.present()) {
    const auto offsets = offsets_of(context, lengths, keys.size);
    memory.push_back(offsets);
    bags.num_bags = lengths.size;
    bags.offsets = Indices(offsets.get(), lengths.size);
  }
  return bags;
}

template <class T>
void sample_digest_as(const Context& context, const Matrix& shard, int64_t first_row, int64_t count,
                      int64_t step, int64_t* digest) {
  for_each_row(context, 1, 0, [=] TSG_HOST_DEVICE(int64_t /*only*/, Team team) {
    const auto bits = [&](int64_t i) {
      return bits_as<uint64_t>(double(Sum<T>(shard.at<T>(first_row + i * step, 0))));
    };
    const uint64_t hash =
        team.wrapping_sum(count, [&](int64_t i) { return scramble(bits(i) + i); });
    const uint64_t unlike_first =
        team.wrapping_sum(count, [&](int64_t i) { return uint64_t{bits(i) != bits(0)}; });
    if (team.leads()) {
      *digest = unlike_first == 0 ? 0 : static_cast<int64_t>(hash | 1);
    }
  });
}

}  // namespace

bool may_have_holes(const Context& context, Indices ids) {
  return waits_to_read() ||
         (ids.is_int64 ? has_negative(context, static_cast<const int64_t*>(ids.data), ids.size)
                       : has_negative(context, static_cast<const int32_t*>(ids.data), ids.size));
}

Bags bags_of_queries(const Context& context, int64_t num_rows, Indices keys, Indices lengths,
                     std::vector<std::shared_ptr<void>>& memory) {
  const std::vector<KeyRange> all{{0, num_rows, 0, 1}};
  return num_rows <= INT32_MAX ? bags_over<int32_t>(context, all, keys, lengths, memory)
                               : bags_over<int64_t>(context, all, keys, lengths, memory);
}

void sample_digest(const Context& context, const Matrix& shard, int64_t first_row, int64_t count,
                   int64_t step, int64_t* digest) {
  with_float_type(shard.dtype, [&]<class T>() {
    sample_digest_as<T>(context, shard, first_row, count, step, digest);
  });
}

RoutedBags join_features(const Context& context, std::span<const PlacedBags> features,
                         const Matrix& out) {
  RoutedBags joined{{out, {}}, {}, {}};
  if (features.empty()) {
    return joined;
  }
  Bags& all = joined.term.bags;
  const auto sections = std::make_shared<std::vector<Section>>();
  bool weighted = false;
  bool mixed = false;
  all.mode = features[0].bags.mode;
  for (const PlacedBags& feature : features) {
    if (sections->empty() || sections->back().first_id != feature.first_id) {
      sections->push_back({all.num_bags, all.num_ids, feature.first_id});
    }
    all.num_bags += feature.bags.num_bags;
    all.num_ids += feature.bags.num_ids;
    all.padding_id = feature.bags.padding_id != kNoPadding ? kSkippedId : all.padding_id;
    weighted |= feature.bags.weights != nullptr;
    mixed |= feature.bags.mode != all.mode;
  }
  const int64_t end_id = std::ranges::max(features, {}, &PlacedBags::end_id).end_id;
  sections->push_back({all.num_bags, all.num_ids, end_id});
  joined.term.grad.rows = all.num_bags;
  joined.term.sections = *sections;
  joined.memory.push_back(sections);
  const auto array = [&]<class T>(bool needed, int64_t count, T /*type*/) {
    return needed ? static_cast<T*>(
                        joined.memory.emplace_back(context.allocate(count, sizeof(T))).get())
                  : nullptr;
  };
  all.ids = end_id <= INT32_MAX ? Indices(array(true, all.num_ids, int32_t{}), all.num_ids)
                                : Indices(array(true, all.num_ids, int64_t{}), all.num_ids);
  with_sum_type(out.dtype, [&]<class S>() {
    FeaturePlace<S> place{0,
                          0,
                          all.ids,
                          array(true, all.num_bags, int32_t{}),
                          array(true, all.num_bags, int32_t{}),
                          array(mixed, all.num_bags, Mode{}),
                          array(weighted, all.num_ids, S{}),
                          array(weighted, all.num_ids, int32_t{})};
    for_each_part(context, std::ssize(features), [&](int64_t i) {
      place_feature(context, features[i], place);
      place.first_bag += features[i].bags.num_bags;
      place.first_entry += features[i].bags.num_ids;
    });
    all.offsets = Indices(place.offsets, all.num_bags);
    all.mode = mixed ? Mode::kMean : all.mode;
    all.modes = place.modes;
    all.weights = place.weights;
    joined.term.grad_rows = Indices(place.grad_rows, all.num_bags);
    joined.input_positions = weighted ? Indices(place.input_positions, all.num_ids) : Indices();
  });
  return joined;
}

RoutedBags stack_features(const Context& context, const StackLayout& layout,
                          const StackInput& input, const Matrix& out, Fault* fault) {
  if (layout.features.empty()) {
    return {};
  }
  const auto stacked = std::make_shared<StackedBags>(context, layout, input, out, fault);
  RoutedBags result{stacked->term(), {}, {stacked}};
  if (const Bags& bags = result.term.bags; bags.weights != nullptr) {
    const auto positions = context.scratch<int32_t>(bags.num_ids);
    stacked->write_input_positions(positions.get());
    result.input_positions = Indices(positions.get(), bags.num_ids);
    result.memory.push_back(positions);
  }
  return result;
}

void interleave_shards(const Context& context, Indices ids, int64_t shard_rows, int64_t shards) {
  for_each(context, ids.size, [=] TSG_HOST_DEVICE(int64_t j) {
    const int64_t shard = quotient(ids[j], shard_rows);
    ids.set(j, (ids[j] - shard * shard_rows) * shards + shard);
  });
}

void answer_queries(const Context& context, std::span<const Matrix> tables,
                    std::span<const int64_t> first_keys, Indices keys, Indices lengths,
                    const Matrix& out) {
  std::vector<Matrix> filled;
  std::ranges::copy_if(tables, std::back_inserter(filled),
                       [](const Matrix& table) { return table.rows > 0; });
  if (filled.empty() || out.width == 0) {
    zero_bytes(context, out.data, out.rows * out.width * out.element_bytes);
    return;
  }
  const Matrix all = span_matrices(filled);
  std::vector<KeyRange> ranges;
  int64_t end_row = 0;
  for (size_t i = 0; i < tables.size(); ++i) {
    if (const Matrix& table = tables[i]; table.rows > 0) {
      const KeyRange range = ranges.emplace_back(KeyRange{
          first_keys[i], table.rows, first_row_in(all, table), table.row_stride / all.row_stride});
      end_row = larger(end_row, range.first_row + range.rows * range.row_step);
    }
  }
  std::vector<std::shared_ptr<void>> memory;
  const Bags queries = end_row <= INT32_MAX
                           ? bags_over<int32_t>(context, ranges, keys, lengths, memory)
                           : bags_over<int64_t>(context, ranges, keys, lengths, memory);
  Lookup(context, all, queries).write(out);
}

void fill_normal_rows(const Context& context, const Matrix& shard, uint64_t seed,
                      uint64_t first_row, uint64_t row_step) {
  with_float_type(shard.dtype, [&]<class T>() {
    fill_normal_rows_as<T>(context, shard, seed, first_row, row_step);
  });
}

}  // namespace tsg
