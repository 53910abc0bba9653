#include "index/key_index.h"

#include <bit>

#include "device/device.h"
#include "device/runs.h"
#include "launch.h"

namespace tsg {
namespace {

constexpr int64_t kProbeRun = 2048;  // entries that one team takes
constexpr int64_t kAhead = 32;       // a whole number of warps, so that a lane reads its own writes
constexpr int64_t kProbeWork = 8;    // of one entry, for sharing out
constexpr int64_t kLowHalf = 0xffffffff;
constexpr int kCountersPerKey = 3;

template <class Body>
void probe_in_runs(const Context& context, int64_t count, const Body& body) {
  for_each_run<kProbeRun>(context, count, count * kProbeWork, body);
}

template <class Key>
struct FindRows {
  KeyIndex index;
  const Key* keys;
  bool has_padding;
  int64_t padding_key;
  int64_t now;
  int32_t* rows;
  int64_t* absent;
  int32_t* seen_before;

  TSG_HOST_DEVICE int64_t probe(int64_t entry, uint64_t home) const {
    const int64_t key = keys[entry];
    for (uint64_t step = 0; step <= index.mask; ++step) {
      KeySlot& slot = index.slots[(home + step) & index.mask];
      const int64_t place = atomic_read(&slot.place);
      if ((place & kLowHalf) == 0) {
        break;
      }
      if (slot.key == key) {
        if (seen_before != nullptr) {
          seen_before[entry] = static_cast<int32_t>(place >> 32);
        }
        if (now != 0 && place >> 32 != now) {  // a hot key's line stays shared
          atomic_write(&slot.place, now << 32 | (place & kLowHalf));
        }
        return (place & kLowHalf) - 1;
      }
    }
    return kAbsentId;
  }

  // `rows` first holds the homes, so that later ones can be fetched early.
  TSG_HOST_DEVICE void operator()(int64_t begin, int64_t end, Team team) const {
    for (const int64_t j : team.share(begin, end)) {
      rows[j] = static_cast<int32_t>(index.home(keys[j]));
    }
    int64_t missed = 0;
    for (const int64_t j : team.share(begin, end)) {
      if (j + kAhead < end) {
        prefetch(index.slots + uint32_t(rows[j + kAhead]), 1);
      }
      const bool is_padding = has_padding && keys[j] == padding_key;
      rows[j] = static_cast<int32_t>(is_padding ? kSkippedId : probe(j, uint32_t(rows[j])));
      missed += rows[j] == kAbsentId ? 1 : 0;
    }
    if (missed > 0) {
      atomic_add(absent, missed);
    }
  }
};

struct InsertKeys {
  KeyIndex index;
  Indices keys;
  Indices places;

  TSG_HOST_DEVICE void operator()(int64_t begin, int64_t end, Team team) const {
    for (const int64_t j : team.share(begin, end)) {
      prefetch(index.slots + index.home(keys[smaller(j + kAhead, end - 1)]), 1);
      const uint64_t home = index.home(keys[j]);
      for (uint64_t step = 0; step <= index.mask; ++step) {
        KeySlot& slot = index.slots[(home + step) & index.mask];
        if (atomic_read(&slot.place) == 0 && atomic_replace(&slot.place, 0, places[j]) == 0) {
          slot.key = keys[j];
          break;
        }
      }
    }
  }
};

// A set of the absent keys, or of all. Each cell ends up with the distance from its key's first
// entry to the last entry of all, whichever thread came first. `cell_of` gets each entry's cell.
struct MeetKeys {
  Indices keys;
  Indices rows;
  int64_t* cells;
  uint64_t mask;
  uint32_t* cell_of;

  TSG_HOST_DEVICE bool has(int64_t j) const { return !rows.present() || rows[j] == kAbsentId; }
  TSG_HOST_DEVICE int64_t first_like(int64_t j) const { return keys.size - cells[cell_of[j]]; }

  TSG_HOST_DEVICE void operator()(int64_t begin, int64_t end, Team team) const {
    for (const int64_t j : team.share(begin, end)) {
      cell_of[j] = uint32_t(scramble(keys[j]) & mask);
    }
    for (const int64_t j : team.share(begin, end)) {
      if (j + kAhead < end) {
        prefetch(cells + cell_of[j + kAhead], 1);
      }
      for (; has(j); cell_of[j] = uint32_t((cell_of[j] + 1) & mask)) {
        int64_t* cell = cells + cell_of[j];
        int64_t held = atomic_read(cell);
        held = held != 0 ? held : atomic_replace(cell, 0, keys.size - j);
        if (held == 0 || keys[keys.size - held] == keys[j]) {
          if (held != 0 && held < keys.size - j) {
            atomic_max(cell, keys.size - j);
          }
          break;
        }
      }
    }
  }
};

struct MarkFirsts {
  MeetKeys set;
  int64_t* is_first;
  int64_t* counts;

  TSG_HOST_DEVICE void operator()(int64_t begin, int64_t end, Team team) const {
    for (const int64_t j : team.share(begin, end)) {
      prefetch(set.cells + set.cell_of[smaller(j + kAhead, end - 1)], 1);
      const bool is_absent = set.has(j);
      const int64_t first = set.first_like(j);
      is_first[j] = is_absent && first == j ? 1 : 0;
      if (counts != nullptr && is_absent) {
        atomic_add(counts + first, 1);
      }
    }
  }
};

// Fills a set that has room for `count` keys, and calls `body(set)`.
template <class Body>
void with_key_set(const Context& context, Indices keys, Indices rows, int64_t count,
                  const Body& body) {
  const uint64_t size = std::bit_ceil(static_cast<uint64_t>(count + count / 2 + 1));
  const auto cells = zeroed<int64_t>(context, static_cast<int64_t>(size));
  const auto cell_of = context.scratch<uint32_t>(keys.size);
  const MeetKeys set{keys, rows, cells.get(), size - 1, cell_of.get()};
  probe_in_runs(context, keys.size, set);
  body(set);
}

TSG_HOST_DEVICE uint64_t counter_hash(int64_t key) {
  return scramble(~key);
}

struct NumberKeys {
  MeetKeys set;
  bool has_padding;
  int64_t padding_key;
  uint64_t lines;
  int64_t shards;
  int64_t* ids;
  int64_t* counts;

  TSG_HOST_DEVICE void operator()(int64_t begin, int64_t end, Team team) const {
    for (const int64_t j : team.share(begin, end)) {
      prefetch(set.cells + set.cell_of[smaller(j + kAhead, end - 1)], 1);
      const int64_t key = set.keys[j];
      const auto owner = static_cast<int64_t>(counter_hash(key) % lines % shards);
      ids[j] = has_padding && key == padding_key ? kSkippedId : set.first_like(j) * shards + owner;
      atomic_add(counts + set.first_like(j), 1);
    }
  }
};

void count_absent(const Context& context, Indices rows, int64_t* total) {
  for_each_run<kProbeRun>(context, rows.size, rows.size,
                          [=] TSG_HOST_DEVICE(int64_t begin, int64_t end, Team team) {
                            int64_t own = 0;
                            for (const int64_t j : team.share(begin, end)) {
                              own += rows[j] == kAbsentId ? 1 : 0;
                            }
                            atomic_add(total, own);
                          });
}

void write_firsts(const Context& context, Indices keys, const int64_t* before,
                  const int64_t* counts, int64_t* out_keys, int64_t* out_counts) {
  for_each(context, keys.size, [=] TSG_HOST_DEVICE(int64_t j) {
    if (before[j + 1] > before[j]) {
      out_keys[before[j]] = keys[j];
      if (counts != nullptr) {
        out_counts[before[j]] = counts[j];
      }
    }
  });
}

// One of a key's counters: a byte if that can hold enough, and otherwise half a word.
struct Counter {
  int64_t* word;
  int shift;
  uint64_t ones;

  TSG_HOST_DEVICE Counter(Counters all, int64_t key, int which) {
    const int bits = all.enough <= 0xff ? 8 : 32;
    const uint64_t hash = counter_hash(key);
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
    for (int64_t seen = atomic_read(word); in(seen) < enough;) {
      const auto added = static_cast<uint64_t>(smaller(count, enough - in(seen)));
      const int64_t found = atomic_replace(word, seen, int64_t(seen + (added << shift)));
      if (found == seen) {
        return;
      }
      seen = found;
    }
  }
};

// Box and Muller's transform. The C library's log and cos would not vectorise, and differ between
// systems. These series are good to about 1e-6.
TSG_HOST_DEVICE float normal_from(uint64_t bits) {
  const float uniform = (static_cast<float>(int32_t(bits >> 40)) + 0.5F) * 0x1p-24F;
  const auto raw = bits_as<int32_t>(uniform);
  const int32_t power = (raw - 0x3f3504f3) >> 23;  // leaves a factor within sqrt(2) of 1
  const auto near_one = bits_as<float>(raw - power * (1 << 23));
  const float z = (near_one - 1) / (near_one + 1);
  const float zz = z * z;
  const float logarithm = static_cast<float>(power) * 0.69314718F +
                          2 * z * (1 + zz * (1 / 3.0F + zz * (1 / 5.0F + zz / 7)));
  // Half a turn of a sine has the same values as a whole turn of a cosine.
  const float x =
      (static_cast<float>(int32_t(bits & 0xffffff)) - 0x1p23F) * (3.14159265F * 0x1p-24F);
  const float xx = x * x;
  const float tail = 1 - xx * (1 / 42.0F) * (1 - xx * (1 / 72.0F) * (1 - xx * (1 / 110.0F)));
  return std::sqrt(-2 * logarithm) * x * (1 - xx * (1 / 6.0F) * (1 - xx * (1 / 20.0F) * tail));
}

template <class T>
void draw_rows_as(const Context& context, const Matrix& table, Indices rows, Indices keys,
                  uint64_t seed, Sum<T> deviation) {
  for_each_cell(context, rows.size, table.width, [=] TSG_HOST_DEVICE(int64_t i, Stride columns) {
    const uint64_t row_seed = scramble(scramble(seed) ^ scramble(keys[i]));
    T* row = table.row<T>(rows[i]);
    for (const int64_t column : columns) {
      row[column * table.column_stride] =
          T(deviation * normal_from(scramble(row_seed + column)) + 0);
    }
  });
}

}  // namespace

void find_rows(const Context& context, KeyIndex index, Indices keys,
               std::optional<int64_t> padding_key, int64_t now, int32_t* rows, int64_t* absent,
               int32_t* seen_before) {
  keys.typed([&]<class Key>(const Key* typed) {
    probe_in_runs(context, keys.size,
                  FindRows<Key>{index, typed, padding_key.has_value(), padding_key.value_or(0), now,
                                rows, absent, seen_before});
  });
}

void insert_keys(const Context& context, KeyIndex index, Indices keys, Indices places) {
  probe_in_runs(context, keys.size, InsertKeys{index, keys, places});
}

NewKeys::NewKeys(const Context& context, Indices keys, Indices rows, bool counted)
    : context_(&context),
      keys_(keys),
      before_(context.scratch<int64_t>(keys.size + 1)),
      counts_(counted ? zeroed<int64_t>(context, keys.size) : nullptr) {
  const auto total = zeroed<int64_t>(context, 1);
  count_absent(context, rows, total.get());
  with_key_set(context, keys, rows, read_value(context, total.get()), [&](const MeetKeys& set) {
    probe_in_runs(context, keys.size, MarkFirsts{set, before_.get(), counts_.get()});
  });
  zero_bytes(context, before_.get() + keys.size, sizeof(int64_t));
  exclusive_scan(context, before_.get(), keys.size + 1);
  size_ = read_value(context, before_.get() + keys.size);
}

void NewKeys::write(int64_t* keys, int64_t* counts) const {
  write_firsts(*context_, keys_, before_.get(), counts_.get(), keys, counts);
}

void number_keys(const Context& context, Indices keys, std::optional<int64_t> padding_key,
                 uint64_t lines, int64_t shards, int64_t* ids, int64_t* counts) {
  zero_bytes(context, counts, keys.size * int64_t{sizeof(int64_t)});
  with_key_set(context, keys, {}, keys.size, [&](const MeetKeys& set) {
    probe_in_runs(context, keys.size,
                  NumberKeys{set, padding_key.has_value(), padding_key.value_or(0), lines, shards,
                             ids, counts});
  });
}

void count_keys(const Context& context, Counters counters, Indices keys, Indices counts,
                bool* has_enough) {
  for_each(context, keys.size, [=] TSG_HOST_DEVICE(int64_t i) {
    prefetch(Counter(counters, keys[smaller(i + kAhead, keys.size - 1)], 0).word, 1);
    for (int which = 0; which < kCountersPerKey; ++which) {
      Counter(counters, keys[i], which).add(counts[i], counters.enough);
    }
  });
  for_each(context, keys.size, [=] TSG_HOST_DEVICE(int64_t i) {
    has_enough[i] = true;
    for (int which = 0; which < kCountersPerKey; ++which) {
      const Counter counter(counters, keys[i], which);
      has_enough[i] &= counter.in(*counter.word) >= counters.enough;
    }
  });
}

void try_counting_keys(const Context& context, Counters counters, Indices keys, Indices counts,
                       bool* has_enough) {
  const int64_t cells = keys.size * kCountersPerKey;
  const auto memory = context.scratch<int64_t>(cells);
  int64_t* before = memory.get();
  for_each(context, cells, [=] TSG_HOST_DEVICE(int64_t i) {
    before[i] = *Counter(counters, keys[i / kCountersPerKey], int(i % kCountersPerKey)).word;
  });
  count_keys(context, counters, keys, counts, has_enough);
  for_each(context, cells, [=] TSG_HOST_DEVICE(int64_t i) {
    atomic_write(Counter(counters, keys[i / kCountersPerKey], int(i % kCountersPerKey)).word,
                 before[i]);
  });
}

void draw_rows(const Context& context, const Matrix& table, Indices rows, Indices keys,
               uint64_t seed, double deviation) {
  with_float_type(table.dtype, [&]<class T>() {
    draw_rows_as<T>(context, table, rows, keys, seed, static_cast<Sum<T>>(deviation));
  });
}

}  // namespace tsg
