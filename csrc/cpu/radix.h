// Stable radix passes over packed words.
#pragma once

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>
#include <vector>

#include "cpu/tasks.h"

namespace tsg {

// A stable split of `count` items into buckets, by all threads. `visit(begin, end, take)` calls
// `take(bucket, word)` for the items in that range, in order; `count_only` may leave the word 0.
// Returns where each bucket starts in `out`, and the end.
template <class Word, class CountVisit, class Visit>
std::vector<int32_t> split_into_buckets(const Context& context, int64_t count, int64_t buckets,
                                        Word* out, const CountVisit& count_only,
                                        const Visit& visit) {
  const int64_t parts = count_tasks(context, count * 2, 2);
  const int64_t stride = buckets + 16;  // keeps the parts' cursors on separate cache lines
  std::vector<int32_t> cursors(parts * stride);
  run_tasks(context, parts, [&](int64_t part) {
    int32_t* sizes = cursors.data() + part * stride;
    count_only(part_begin(count, parts, part), part_begin(count, parts, part + 1),
               [sizes](uint64_t bucket, Word /*word*/) { ++sizes[bucket]; });
  });
  std::vector<int32_t> starts(buckets + 1);
  int32_t position = 0;
  for (int64_t bucket = 0; bucket < buckets; ++bucket) {
    for (int64_t part = 0; part < parts; ++part) {
      position += std::exchange(cursors[part * stride + bucket], position);
    }
    starts[bucket + 1] = position;
  }
  run_tasks(context, parts, [&](int64_t part) {
    int32_t* next = cursors.data() + part * stride;
    visit(part_begin(count, parts, part), part_begin(count, parts, part + 1),
          [next, out](uint64_t bucket, Word word) { out[next[bucket]++] = word; });
  });
  return starts;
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

// Sorts by the bits from `low_bit` up, on one thread. `spare` has room for `count` words.
template <class Word>
void sort_words(Word* words, Word* spare, int64_t count, int low_bit) {
  constexpr int kMaxDigitBits = 11;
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
  const int bits = std::bit_width(differing_bits(words, count, words[0]) >> low_bit);
  // A pass also costs a step for each digit, so few words get short digits.
  const int longest = smaller<int>(kMaxDigitBits, std::bit_width(uint64_t(count)));
  const int passes = (bits + longest - 1) / longest;
  Word* from = words;
  Word* to = spare;
  for (int pass = 0; pass < passes; ++pass, std::swap(from, to)) {
    const int digit_bits = (bits + passes - 1) / passes;
    const int shift = low_bit + pass * digit_bits;
    const Word mask = (Word{1} << digit_bits) - 1;
    int32_t next[1 << kMaxDigitBits];
    std::fill_n(next, mask + 1, 0);
    for (int64_t i = 0; i < count; ++i) {
      ++next[(from[i] >> shift) & mask];
    }
    std::exclusive_scan(next, next + mask + 1, next, 0);
    for (int64_t i = 0; i < count; ++i) {
      const Word word = from[i];
      to[next[(word >> shift) & mask]++] = word;
    }
  }
  if (from != words) {
    std::copy_n(from, count, words);
  }
}

// The same result from all threads, for a bucket that holds much of the batch.
template <class Word>
void sort_words_in_parallel(const Context& context, Word* words, Word* spare, int64_t count,
                            int low_bit) {
  constexpr int kDigitBits = 8;
  constexpr Word kMask = (1 << kDigitBits) - 1;
  Word differing = 0;
  run_ranges(context, count, count, [&](int64_t begin, int64_t end) {
    const Word here = differing_bits(words + begin, end - begin, words[0]);
    __atomic_fetch_or(&differing, here, __ATOMIC_RELAXED);
  });
  Word* from = words;
  Word* to = spare;
  const int high_bit = std::bit_width(differing);
  for (int shift = low_bit; shift < high_bit; shift += kDigitBits, std::swap(from, to)) {
    const auto visit = [from, shift](int64_t begin, int64_t end, const auto& take) {
      for (int64_t i = begin; i < end; ++i) {
        take((from[i] >> shift) & kMask, from[i]);
      }
    };
    split_into_buckets(context, count, kMask + 1, to, visit, visit);
  }
  if (from != words) {
    run_ranges(context, count, count, [&](int64_t begin, int64_t end) {
      std::copy(from + begin, from + end, words + begin);
    });
  }
}

}  // namespace tsg
