// The sparse matrix that every op multiplies by. It has a row for each bag, and an entry for each
// id.
#pragma once

#include <cmath>

#include "core/views.h"

namespace tsg {

enum class Mode : uint8_t { kSum, kMean, kSqrtN };

inline constexpr int64_t kNoPadding = -1;

// The padding id of bags that were merged from several lookups, each with a padding id of its own.
inline constexpr int64_t kSkippedId = -2;

// Marks a key that has no row, in bags whose padding id is kSkippedId. Unlike padding, such an
// entry counts in its bag's divisor. It adds nothing to the sum.
inline constexpr int64_t kAbsentId = -1;
// A special value of padding_idx. It says that the ids are a hash table's rows, and may include the
// "holes" kAbsentId and kSkippedId.
inline constexpr int64_t kHasHoles = INT32_MIN;

// Returns what one weight adds to the total from which its bag's divisor is computed.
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
  // The mode of each bag, if the bags differ in it. `mode` must then be anything but kSum.
  const Mode* modes = nullptr;
  int64_t padding_id = kNoPadding;  // entries with this id are skipped

  // Returns the position of the bag's first entry. `bag` may be num_bags, which gives the end.
  TSG_HOST_DEVICE int64_t begin(int64_t bag) const {
    if (!offsets.present()) {
      return bag * bag_size;
    }
    return bag < offsets.size ? offsets[bag] : num_ids;
  }

  TSG_HOST_DEVICE int64_t end(int64_t bag) const { return begin(bag + 1); }

  // Returns the bag of the entry at `position`, or num_bags for a position past the last bag.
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

// A run of bags whose ids lie in a range that no other bags use, like the bags of one table in a
// stack. A section's bags, entries and ids end where those of the next section begin.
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

// A long bag is summed in chunks of a fixed size, counted from the bag's start. Threads can then
// share a hot id, and the result does not depend on their number. To index the chunks, all
// positions are cut into windows one chunk long. At most one chunk that is not the first of its bag
// starts in each window, so the window's index identifies that chunk and its row of partial sums.
struct Chunk {
  int64_t bag = 0;
  int64_t begin = 0;
  int64_t end = 0;

  TSG_HOST_DEVICE bool empty() const { return begin >= end; }
};

// Returns the chunk that starts in `window` and is not the first of its bag, or an empty chunk.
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
