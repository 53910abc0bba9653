// The sparse matrix that every op multiplies by: one row a bag, one entry an id.
#pragma once

#include <cmath>

#include "core/views.h"

namespace tsg {

enum class Mode : uint8_t { kSum, kMean, kSqrtN };

inline constexpr int64_t kNoPadding = -1;

// The padding id of bags that were put together from several, each with a padding id of its own.
inline constexpr int64_t kSkippedId = -2;

// Beside that padding id: a key without a row. It counts in a divisor, and is otherwise skipped.
inline constexpr int64_t kAbsentId = -1;
// In place of a padding_idx: the ids are a hash table's rows, and may be kAbsentId or kSkippedId.
inline constexpr int64_t kHasHoles = INT32_MIN;

// What one weight adds to the total that its bag is divided by.
template <class S>
TSG_HOST_DEVICE S divisor_term(Mode mode, S weight) {
  return mode == Mode::kSqrtN ? weight * weight : weight;
}

// The factor on a bag's sum, given the total of its divisor terms. A zero total gives zero.
template <class S>
TSG_HOST_DEVICE S mode_scale(Mode mode, S total) {
  if (mode == Mode::kSum) {
    return 1;
  }
  return total == 0 ? 0 : 1 / (mode == Mode::kSqrtN ? std::sqrt(total) : total);
}

// Entry j of bag b has the gain weights[j] * scale(b). Weights and scales have the sum type.
struct Bags {
  int64_t num_bags = 0;
  int64_t num_ids = 0;
  Indices ids;                    // absent: entry j reads row j
  Indices offsets;                // where each bag begins, with or without the last one's end
  int64_t bag_size = 1;           // without offsets, the length of every bag
  Indices bag_of_entry;           // in place of offsets, in any order; only grouping accepts it
  const void* weights = nullptr;  // null: all ones
  const void* scales = nullptr;   // null: a bag's scale follows from its length
  Mode mode = Mode::kSum;
  const Mode* modes = nullptr;      // each bag's own, if they differ; `mode` is then any but a sum
  int64_t padding_id = kNoPadding;  // entries with this id are skipped

  // Also valid for bag == num_bags.
  TSG_HOST_DEVICE int64_t begin(int64_t bag) const {
    if (!offsets.present()) {
      return bag * bag_size;
    }
    return bag < offsets.size ? offsets[bag] : num_ids;
  }

  TSG_HOST_DEVICE int64_t end(int64_t bag) const { return begin(bag + 1); }

  // num_bags, for a position past the last bag.
  TSG_HOST_DEVICE int64_t bag_containing(int64_t position) const {
    if (bag_of_entry.present()) {
      return bag_of_entry[position];
    }
    if (!offsets.present()) {
      return position / bag_size;
    }
    return first_reaching(num_bags, [&](int64_t bag) { return end(bag) > position; });
  }

  // Whether an entry reads no row.
  TSG_HOST_DEVICE bool skips(int64_t id) const { return id == padding_id || id < 0; }

  TSG_HOST_DEVICE Mode mode_of(int64_t bag) const { return modes != nullptr ? modes[bag] : mode; }

  template <class S>
  TSG_HOST_DEVICE S weight(int64_t position) const {
    return weights != nullptr ? static_cast<const S*>(weights)[position] : S{1};
  }

  template <class S>
  TSG_HOST_DEVICE S scale(int64_t bag) const {
    if (scales != nullptr) {
      return static_cast<const S*>(scales)[bag];
    }
    if (mode == Mode::kSum) {
      return 1;
    }
    return mode_scale(mode_of(bag), static_cast<S>(end(bag) - begin(bag)));
  }

  TSG_HOST_DEVICE bool has_gains() const { return weights != nullptr || mode != Mode::kSum; }
};

// Bags whose ids lie apart from all others', as those of one table of a stack do. The next section
// says where each of the three ranges ends.
struct Section {
  int64_t first_bag;
  int64_t first_entry;
  int64_t first_id;
};

// `count` bags of one entry each.
inline Bags single_entry_bags(int64_t count, Indices ids = {}) {
  Bags bags;
  bags.num_bags = count;
  bags.num_ids = count;
  bags.ids = ids;
  return bags;
}

// A long bag is summed in chunks counted from its own start, so that one hot id is shared among
// threads in a way that their number does not change. Cut the positions into windows one chunk
// long: each holds the start of at most one chunk that is not the first of its bag. The window's
// index therefore names that chunk, and its row among the partial sums.
struct Chunk {
  int64_t bag = 0;
  int64_t begin = 0;
  int64_t end = 0;

  TSG_HOST_DEVICE bool empty() const { return begin >= end; }
};

TSG_HOST_DEVICE inline Chunk later_chunk_in(const Bags& bags, int64_t window, int64_t chunk_size) {
  const int64_t position = window * chunk_size;
  const int64_t bag = bags.bag_containing(position);
  if (bag >= bags.num_bags || bags.begin(bag) == position) {
    return {};
  }
  const int64_t first = bags.begin(bag);
  const int64_t begin = first + divide_up(position - first, chunk_size) * chunk_size;
  return {bag, begin, smaller(begin + chunk_size, bags.end(bag))};
}

}  // namespace tsg
