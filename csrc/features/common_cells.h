// The keys of the commonest cells, without a branch: counts, and ids of 8 to 16 bytes. Each
// function returns 1 if the cell is of its kind, and then gives the key that cell_keys.h would.
#pragma once

#include "features/cell_keys.h"
#include "launch.h"

namespace tsg::cell {

// The cells that one thread reads at a time.
inline constexpr int kLanes = Team::kSize == 1 ? 64 : 1;

inline constexpr uint64_t kOnes = 0x0101010101010101;  // a 1 in each byte

// By arithmetic, as the compiler would make a branch of `flag ? a : b`.
TSG_HOST_DEVICE inline uint64_t choose(uint64_t flag, uint64_t a, uint64_t b) {
  return b ^ ((a ^ b) & (0 - flag));
}

TSG_HOST_DEVICE inline uint64_t key_of_count(double count, uint64_t is_missing, double median) {
  return choose(is_missing, key_of_scale(kMissingNumber, median), key_of_scale(count, median));
}

TSG_HOST_DEVICE inline uint64_t read_integer(int64_t integer, double median, uint64_t& key) {
  constexpr uint64_t kLargest = 999'999'999'999'999;  // that reads the same from its digits
  const uint64_t is_null = integer == kNullInteger;
  key = key_of_count(static_cast<double>(integer), is_null, median);
  return is_null | uint64_t{static_cast<uint64_t>(integer) + kLargest <= 2 * kLargest};
}

// The 8 bytes that start each cell and the 8 that end it. They go beyond a shorter one.
class Words {
 public:
  // It drops one final space, which is what the line splitter leaves.
  TSG_HOST_DEVICE void load(int i, Text text, int64_t begin, int64_t end) {
    if (begin < 8 || begin > end || end > text.size - 8) {
      firsts_[i] = lasts_[i] = 0;
      sizes_[i] = kUnread;
      return;
    }
    end -= int64_t{end > begin} & int64_t{text.bytes[end - 1] == ' '};
    firsts_[i] = text.word(begin);
    lasts_[i] = text.word(end - 8);
    sizes_[i] = end - begin;
  }

  // An empty cell, or one whose bytes all come after '.' in ASCII. Such a one has no other
  // spelling, needs no trimming, and is no list.
  TSG_HOST_DEVICE uint64_t read_long_category(int i, uint64_t& key) const {
    const uint64_t size = sizes_[i];
    const uint64_t low = has_low_bytes(firsts_[i]) | has_low_bytes(lasts_[i]);
    key = choose(size == 0, hashing::kPrime2, hashing::of_two_words(firsts_[i], lasts_[i], size));
    return uint64_t{size == 0} | (uint64_t{low == 0} & uint64_t{size - 8 <= 8});
  }

  // Up to 8 digits, which it adds up in pairs, fours and eights.
  TSG_HOST_DEVICE uint64_t read_short_count(int i, double median, uint64_t& key) const {
    const uint64_t fits = sizes_[i] <= 8;
    const uint64_t half = 4 * choose(fits, sizes_[i], 0);
    uint64_t digits = (lasts_[i] ^ kOnes * '0') & ~(UINT64_MAX >> half >> half);
    const uint64_t others = (digits | (digits + kOnes * (0x80 - 10))) & kOnes << 7;
    digits = (digits * 10 + (digits >> 8)) & 0x00ff00ff00ff00ff;
    digits = (digits * 100 + (digits >> 16)) & 0x0000ffff0000ffff;
    digits = (digits * 10000 + (digits >> 32)) & 0xffffffff;
    key = key_of_count(as_double(digits), half == 0, median);
    return fits & uint64_t{others == 0};
  }

 private:
  static constexpr uint64_t kUnread = 17;  // a size that neither function takes

  TSG_HOST_DEVICE static uint64_t has_low_bytes(uint64_t word) {
    return (word - kOnes * ('.' + 1)) & ~word & kOnes << 7;
  }

  // For a count below 2^52, through the mantissa of that power. AVX2 cannot convert 64 bits.
  TSG_HOST_DEVICE static double as_double(uint64_t count) {
    constexpr double kPower = 4503599627370496.0;
    const uint64_t bits = bits_of(kPower) | count;
    double sum = 0;
    memcpy(&sum, &bits, sizeof(sum));
    return sum - kPower;
  }

  uint64_t firsts_[kLanes];
  uint64_t lasts_[kLanes];
  uint64_t sizes_[kLanes];
};

}  // namespace tsg::cell
