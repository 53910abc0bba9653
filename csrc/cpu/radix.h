// Stable radix passes over packed words.
#pragma once

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "cpu/prefetch.h"
#include "cpu/tasks.h"

namespace tsg {

template <class Word>
struct Item {
  uint64_t bucket;
  Word word;
};

// count_items and place_items take kBatch items at a time, and do a batch's loads before its
// stores. Loads that have to wait for the preceding store would make them almost twice as slow.
inline constexpr int kBatch = 16;

template <class ItemAt>
void count_items(int64_t begin, int64_t end, const ItemAt& item_at, int32_t* sizes) {
  for (; begin + kBatch <= end; begin += kBatch) {
    uint64_t buckets[kBatch];
#pragma GCC unroll kBatch
    for (int i = 0; i < kBatch; ++i) {
      buckets[i] = item_at(begin + i).bucket;
    }
#pragma GCC unroll kBatch
    for (const uint64_t bucket : buckets) {
      ++sizes[bucket];
    }
  }
  for (; begin < end; ++begin) {
    ++sizes[item_at(begin).bucket];
  }
}

template <class Word, class ItemAt>
void place_items(int64_t begin, int64_t end, const ItemAt& item_at, int32_t* next, Word* out) {
  for (; begin + kBatch <= end; begin += kBatch) {
    Item<Word> items[kBatch];
#pragma GCC unroll kBatch
    for (int i = 0; i < kBatch; ++i) {
      items[i] = item_at(begin + i);
    }
#pragma GCC unroll kBatch
    for (Item<Word>& item : items) {
      item.bucket = next[item.bucket]++;
    }
#pragma GCC unroll kBatch
    for (const Item<Word>& item : items) {
      out[item.bucket] = item.word;
      // There are too many write streams for the hardware prefetcher to follow.
      __builtin_prefetch(reinterpret_cast<char*>(out + item.bucket) + kCacheLine);
    }
  }
  for (; begin < end; ++begin) {
    const Item<Word> item = item_at(begin);
    out[next[item.bucket]++] = item.word;
  }
}

// A stable split of `count` items into buckets. Each thread calls `count_range(begin, end, sizes)`,
// and later `place_range(begin, end, next)`. Returns where each bucket starts, and the end.
template <class CountRange, class PlaceRange>
std::vector<int32_t> split_into_buckets(const Context& context, int64_t count, int64_t buckets,
                                        const CountRange& count_range,
                                        const PlaceRange& place_range) {
  const int64_t parts = count_tasks(context, count * 2, 2);
  const int64_t stride = buckets + 16;  // keeps the parts' cursors on separate cache lines
  std::vector<int32_t> cursors(parts * stride);
  const auto on_each_part = [&](const auto& body) {
    run_tasks(context, parts, [&](int64_t part) {
      body(part_begin(count, parts, part), part_begin(count, parts, part + 1),
           cursors.data() + part * stride);
    });
  };
  on_each_part(count_range);
  std::vector<int32_t> starts(buckets + 1);
  int32_t position = 0;
  for (int64_t bucket = 0; bucket < buckets; ++bucket) {
    for (int64_t part = 0; part < parts; ++part) {
      position += std::exchange(cursors[part * stride + bucket], position);
    }
    starts[bucket + 1] = position;
  }
  on_each_part(place_range);
  return starts;
}

template <class Word>
auto digit_of(const Word* words, int shift, int bits) {
  return
      [=](int64_t i) { return Item<Word>{words[i] >> shift & ((Word{1} << bits) - 1), words[i]}; };
}

// The bits in which some of the words differ from `reference`.
template <class Word>
Word differing_bits(const Word* words, int64_t count, Word reference) {
  Word differing = 0;
  for (int64_t i = 0; i < count; ++i) {
    differing |= words[i] ^ reference;
  }
  return differing;
}

inline constexpr int kMaxDigitBits = 11;

// One stable counting-sort pass. All the words of a hot id would wait on one counter, so the two
// halves of the input are processed in alternation, each with counters of its own.
template <class Word>
void sort_by_digit(const Word* from, Word* to, int64_t count, int shift, int bits) {
  constexpr int kWords = 8;  // at a time, from each half in turn
  const int64_t half = count / 2;
  const int64_t side_by_side = half / (kWords / 2) * (kWords / 2);
  const Word mask = (Word{1} << bits) - 1;
  int32_t counters[2 << kMaxDigitBits];
  const auto counter = [&](Word word, int side) -> int32_t& {
    return counters[size_t{word >> shift & mask} * 2 + side];
  };
  const auto read = [&](int64_t i, Word* words) {
#pragma GCC unroll 8
    for (int k = 0; k < kWords; ++k) {
      words[k] = from[k % 2 * half + i + k / 2];
    }
  };
  const auto for_the_rest = [&](const auto& body) {
    for (int side = 0; side < 2; ++side) {
      for (int64_t i = side * half + side_by_side; i < (side == 0 ? half : count); ++i) {
        body(from[i], counter(from[i], side));
      }
    }
  };

  std::fill_n(counters, 2 << bits, 0);
  for (int64_t i = 0; i < side_by_side; i += kWords / 2) {
    Word words[kWords];
    read(i, words);
#pragma GCC unroll 8
    for (int k = 0; k < kWords; ++k) {
      ++counter(words[k], k % 2);
    }
  }
  for_the_rest([](Word /*word*/, int32_t& size) { ++size; });
  std::exclusive_scan(counters, counters + (2 << bits), counters, 0);
  for (int64_t i = 0; i < side_by_side; i += kWords / 2) {
    Word words[kWords];
    uint32_t places[kWords];
    read(i, words);
#pragma GCC unroll 8
    for (int k = 0; k < kWords; ++k) {
      places[k] = counter(words[k], k % 2)++;
    }
#pragma GCC unroll 8
    for (int k = 0; k < kWords; ++k) {
      to[places[k]] = words[k];
    }
  }
  for_the_rest([to](Word word, int32_t& next) { to[next++] = word; });
}

// Sorts by the bits from `low_bit` up, on one thread. `spare` has room for `count` words.
template <class Word>
void sort_words(Word* words, Word* spare, int64_t count, int low_bit) {
  if (count <= 24) {
    for (int64_t i = 1; i < count; ++i) {
      const Word word = words[i];
      int64_t j = i;
      for (; j > 0 && words[j - 1] >> low_bit > word >> low_bit; --j) {
        words[j] = words[j - 1];
      }
      words[j] = word;
    }
    return;
  }
  const int bits = bit_length(differing_bits(words, count, words[0]) >> low_bit);
  // A pass also takes a step for each possible digit value, so small inputs use narrow digits.
  const int longest = smaller<int>(kMaxDigitBits, bit_length(uint64_t(count)));
  const int passes = (bits + longest - 1) / longest;
  Word* from = words;
  Word* to = spare;
  for (int pass = 0; pass < passes; ++pass, std::swap(from, to)) {
    const int digit_bits = (bits + passes - 1) / passes;
    sort_by_digit(from, to, count, low_bit + pass * digit_bits, digit_bits);
  }
  if (from != words) {
    std::copy_n(from, count, words);
  }
}

// Gives the same result as sort_words, using all threads. It is meant for a bucket that holds much
// of the batch.
template <class Word>
void sort_words_in_parallel(const Context& context, Word* words, Word* spare, int64_t count,
                            int low_bit) {
  Word differing = 0;
  run_ranges(context, count, count, [&](int64_t begin, int64_t end) {
    const Word here = differing_bits(words + begin, end - begin, words[0]);
    __atomic_fetch_or(&differing, here, __ATOMIC_RELAXED);
  });
  Word* from = words;
  Word* to = spare;
  const int high_bit = bit_length(differing);
  const int64_t bits = larger(1, high_bit - low_bit);
  const auto digit_bits = static_cast<int>(divide_up(bits, divide_up(bits, kMaxDigitBits)));
  for (int shift = low_bit; shift < high_bit; shift += digit_bits, std::swap(from, to)) {
    const auto digit = digit_of(from, shift, digit_bits);
    split_into_buckets(
        context, count, 1 << digit_bits,
        [&](int64_t begin, int64_t end, int32_t* sizes) { count_items(begin, end, digit, sizes); },
        [&](int64_t begin, int64_t end, int32_t* next) {
          place_items(begin, end, digit, next, to);
        });
  }
  if (from != words) {
    run_ranges(context, count, count, [&](int64_t begin, int64_t end) {
      std::copy(from + begin, from + end, words + begin);
    });
  }
}

}  // namespace tsg
