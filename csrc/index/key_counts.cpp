#include "index/key_counts.h"

#include <bit>

#include "device/device.h"
#include "device/runs.h"
#include "launch.h"

namespace tsg {
namespace {

// Builds a hash set of the batch's keys. Each cell ends up with `keys.size - j` for its key's first
// entry j, in whatever order the threads run. `cell_of` gets each entry's cell.
struct FillKeySet {
  KeyColumn keys;
  int64_t* cells;
  uint64_t mask;
  int64_t* cell_of;
  const int64_t* tags;

  TSG_HOST_DEVICE int64_t tag(int64_t j) const {
    return tags != nullptr ? tags[keys.position(j)] : 0;
  }

  TSG_HOST_DEVICE bool are_same(int64_t i, int64_t j) const {
    return keys[i] == keys[j] && tag(i) == tag(j);
  }

  TSG_HOST_DEVICE void operator()(int64_t begin, int64_t end, Team team) const {
    for (const int64_t j : team.share(begin, end)) {
      cell_of[j] = int64_t(scramble(keys[j] ^ tag(j) << 32) & mask);
    }
    for (const int64_t j : team.share(begin, end)) {
      if (j + kProbeAhead < end) {
        prefetch(cells + cell_of[j + kProbeAhead], 1);
      }
      for (;; cell_of[j] = int64_t((cell_of[j] + 1) & mask)) {
        int64_t* cell = cells + cell_of[j];
        int64_t held = atomic_read(cell);
        held = held != 0 ? held : atomic_replace(cell, 0, keys.size - j);
        if (held == 0 || are_same(keys.size - held, j)) {
          if (held != 0 && held < keys.size - j) {
            atomic_max(cell, keys.size - j);
          }
          break;
        }
      }
    }
  }
};

// One of a key's counters: a byte if that can hold enough, and otherwise half a word.
struct Counter {
  int64_t* word;
  int shift;
  uint64_t ones;

  TSG_HOST_DEVICE Counter(Counters all, int64_t key, int which) {
    const int bits = all.enough <= 0xff ? 8 : 32;
    const uint64_t hash = scramble(~key);
    const uint64_t start = scramble(hash);
    const uint64_t counter = start + which * (start >> 32 | 1);  // an odd step keeps them apart
    const auto bit = int(counter * bits % (64 * kWordsPerCounterLine));
    word = all.words + hash % all.lines / all.shards * kWordsPerCounterLine + bit / 64;
    shift = bit % 64;
    ones = (uint64_t{1} << bits) - 1;
  }

  TSG_HOST_DEVICE int64_t in(int64_t value) const {
    return int64_t(uint64_t(value) >> shift & ones);
  }

  TSG_HOST_DEVICE void add(int64_t count, int64_t enough) const {
    for (int64_t seen = atomic_read(word); count > 0 && in(seen) < enough;) {
      const auto added = static_cast<uint64_t>(smaller(count, enough - in(seen)));
      const int64_t found = atomic_replace(word, seen, int64_t(seen + (added << shift)));
      if (found == seen) {
        return;
      }
      seen = found;
    }
  }
};

}  // namespace

void find_first_entries(const Context& context, const KeyColumn& keys, const int64_t* counts,
                        int64_t* firsts, int64_t* totals, const int64_t* tags) {
  const int64_t size = keys.size;
  const uint64_t num_cells = std::bit_ceil(static_cast<uint64_t>(size + size / 2 + 1));
  const auto memory = zeroed<int64_t>(context, static_cast<int64_t>(num_cells));
  int64_t* cells = memory.get();
  zero_bytes(context, totals, totals != nullptr ? size * int64_t{sizeof(int64_t)} : 0);
  for_each_run<kProbeRun>(context, size, size * kProbeWork,
                          FillKeySet{keys, cells, num_cells - 1, firsts, tags});
  for_each_run<kProbeRun>(context, size, size * kProbeWork,
                          [=] TSG_HOST_DEVICE(int64_t begin, int64_t end, Team team) {
                            for (const int64_t j : team.share(begin, end)) {
                              if (j + kProbeAhead < end) {
                                prefetch(cells + firsts[j + kProbeAhead], 1);
                              }
                              firsts[j] = size - cells[firsts[j]];
                              if (totals != nullptr) {
                                atomic_add(totals + firsts[j], counts != nullptr ? counts[j] : 1);
                              }
                            }
                          });
}

void count_keys(const Context& context, Counters counters, const int64_t* keys,
                const int64_t* counts, int64_t size, int64_t* has_enough, int64_t* before) {
  for_each(context, before != nullptr ? size * kCountersPerKey : 0, [=] TSG_HOST_DEVICE(int64_t i) {
    before[i] = *Counter(counters, keys[i / kCountersPerKey], int(i % kCountersPerKey)).word;
  });
  for_each(context, size, [=] TSG_HOST_DEVICE(int64_t i) {
    prefetch(Counter(counters, keys[smaller(i + kProbeAhead, size - 1)], 0).word, 1);
    for (int which = 0; which < kCountersPerKey; ++which) {
      Counter(counters, keys[i], which).add(counts[i], counters.enough);
    }
  });
  for_each(context, size, [=] TSG_HOST_DEVICE(int64_t i) {
    has_enough[i] = counts[i] > 0 ? 1 : 0;
    for (int which = 0; which < kCountersPerKey; ++which) {
      const Counter counter(counters, keys[i], which);
      has_enough[i] &= counter.in(*counter.word) >= counters.enough ? 1 : 0;
    }
  });
}

void restore_counts(const Context& context, Counters counters, const int64_t* keys, int64_t size,
                    const int64_t* before, const int64_t* only_if) {
  for_each(context, size * kCountersPerKey, [=] TSG_HOST_DEVICE(int64_t i) {
    if (only_if == nullptr || *only_if != 0) {
      const Counter counter(counters, keys[i / kCountersPerKey], int(i % kCountersPerKey));
      atomic_write(counter.word, before[i]);
    }
  });
}

}  // namespace tsg
